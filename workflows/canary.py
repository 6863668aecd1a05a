"""The canary: the new version takes a share of real traffic beside the old one, and is judged by its requests."""

from temporalio import workflow

from changeover.workflows.operation import OperationWorkflow
from changeover.workflows.steps import TimedOut, check_interval, seconds_since

with workflow.unsafe.imports_passed_through():
    from changeover.activities import canary, rollout
    from changeover.activities.rollout import Release
    from changeover.api.errors import Failed, Superseded
    from changeover.api.results import CanaryStep, Data
    from changeover.serving.meter import Look, Window
    from changeover.words import span

QUIET_SECONDS = 20.0
"""How long a step waits for enough requests. With the agent's start, a quiet service is held up for under 30 s."""
UNREADABLE_SECONDS = 120.0
"""How long the requests may be unreadable before the rollout goes back unjudged."""


class RollingWorkflow(OperationWorkflow):
    """A workflow that can replace a RayService's cluster."""

    promoted = False

    @workflow.signal
    def promote(self, *_: object) -> None:
        self.promoted = self.woken = True

    async def wait_for_promotion(self, release: Release, timeout: float) -> None:
        began = workflow.now()
        while not self.promoted:
            interval = check_interval(seconds_since(began))
            await self.wait(rollout.check_gate, release, idle=interval)
            if (left := timeout - seconds_since(began)) <= 0 and not self.promoted:
                raise Failed(f"nobody promoted it within {span(timeout)}")
            await self.sleep(min(interval, left), f"paused: `changeover promote` or `abort` within {span(round(left))}")
        self.promoted = False  # it says nothing of a canary that has yet to run


async def run_canary(op: RollingWorkflow, release: Release) -> None:
    """Raises Failed, with the new version out of traffic, if it is plainly worse."""
    if not await start_counting(op, release):
        return
    for percent in release.roll.checks.steps or [0]:
        window = await op.wait(canary.shift_traffic, canary.ShiftTraffic(release=release, percent=percent))
        if not window:
            op.result.note("there was no canary, since one of the two clusters had no pod that could take traffic")
            return
        await judge_step(op, release, window)


async def judge_step(op: RollingWorkflow, release: Release, window: Window) -> None:
    step = await judge(op, release, window)
    if step.verdict == "failed":
        await op.do(canary.take_out_of_traffic, Data())
    await conclude(op, step)


async def start_counting(op: RollingWorkflow, release: Release) -> bool:
    """False under --no-canary, which needs the counts only to judge the bake and the drain."""
    try:
        await op.wait(canary.start_counting, release, UNREADABLE_SECONDS)
    except Superseded:
        raise
    except (Failed, TimedOut) as why:
        if release.roll.checks.canary:
            raise Failed(f"the new version cannot be judged: {why}; --no-canary goes ahead without that") from None
        op.result.note(f"the new version could not be judged: {why}")
    return release.roll.checks.canary


async def judge(op: RollingWorkflow, release: Release, window: Window) -> CanaryStep:
    """Holds the step until it has passed and --step-time is over, or it fails, or the service proves too quiet."""
    hold, watched = release.roll.checks.step_time, 0.0
    while True:
        seconds = max(1, min(check_interval(watched), max(hold, QUIET_SECONDS) - watched))
        order = canary.Watch(release=release, window=window, seconds=seconds, ends_when_passed=watched >= hold)
        look = await watch(op, order)
        window, watched = look.window, watched + look.watched
        if look.step.verdict == "failed" or (look.step.verdict == "passed" and watched >= hold):
            return look.step
        if watched >= max(hold, canary.IDLE_SECONDS if look.is_idle else QUIET_SECONDS):
            break
    look = await watch(op, canary.Watch(release=release, window=window, is_last_look=True))
    return await wait_for_a_person(op, release, look) if release.roll.checks.is_strict else look.step


async def watch(op: RollingWorkflow, order: canary.Watch, idle: float = 0) -> Look:
    summary = f"Judge the new version {order.window.name}"
    try:
        look = await op.wait(canary.watch_traffic.titled(summary), order, order.seconds + UNREADABLE_SECONDS, idle)
    except TimedOut as waiting:
        raise Failed(f"the new version could not be judged for {span(UNREADABLE_SECONDS)}: {waiting}") from None
    op.canary = look.step
    return look


async def wait_for_a_person(op: RollingWorkflow, release: Release, look: Look) -> CanaryStep:
    """The user asked for proof, and there is too little traffic. More may come, or they may `promote` it anyway."""
    began, timeout = workflow.now(), release.roll.promote_timeout
    while look.step.verdict == "not enough traffic to tell" and not op.promoted:
        if (left := timeout - seconds_since(began)) <= 0:
            await op.do(canary.record_verdict, look.step)
            raise Failed(f"there was not enough traffic to tell, and nobody promoted it within {span(timeout)}")
        interval = min(check_interval(seconds_since(began)), left)
        await op.sleep(
            interval, f"not enough traffic to tell: `changeover promote` or `abort` within {span(round(left))}"
        )
        look = await watch(op, canary.Watch(release=release, window=look.window), idle=2 * interval)
    return look.step


async def conclude(op: RollingWorkflow, step: CanaryStep) -> None:
    await op.do(canary.record_verdict.titled(f"Verdict {step.name}: {step.verdict} ({step.reason})"[:180]), step)
    if step.verdict == "failed":
        raise Failed(step.failure())

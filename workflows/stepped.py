"""A rollout in steps, for when there is no room for two clusters. The canary's verdict is taken at every step."""

from temporalio import workflow

from changeover.workflows.canary import UNREADABLE_SECONDS, RollingWorkflow, judge_step, start_counting

with workflow.unsafe.imports_passed_through():
    from changeover.activities import stepped
    from changeover.activities.rollout import Release
    from changeover.api.results import Data


async def move_in_steps(op: RollingWorkflow, release: Release, pause_timeout: float | None) -> Release:
    """Returns with the new cluster whole, behind the gate, and with whichever old workers were not in its way."""
    await op.do(stepped.begin_steps, release)
    growth, removed = await add_workers(op, release), 0
    if pause_timeout is not None:
        await op.wait_for_promotion(release, pause_timeout)
        growth = await add_workers(op, release)
    await start_counting(op, release)
    await op.require(stepped.check_agent, release, UNREADABLE_SECONDS, "it cannot go in steps, as seen in")
    while True:
        if growth.joining:
            window = await op.wait(stepped.send_traffic, stepped.SendTraffic(joining=growth.joining))
            await judge_step(op, release, window)
        if growth.is_complete:
            break
        # Old workers are removed only after traffic has left them and their requests have finished.
        removed = (await op.wait(stepped.remove_workers, stepped.RemoveWorkers(removed=removed))).workers
        growth = await add_workers(op, release)
    await op.do(stepped.end_steps, Data())
    return release.model_copy(update={"endpoints": growth.endpoints})


async def add_workers(op: RollingWorkflow, release: Release) -> stepped.Growth:
    return await op.require(stepped.add_workers, release, release.roll.ready_timeout, "the next step was not ready in")

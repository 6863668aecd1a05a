"""After a suspend's commit point: gives Ray jobs their notice and time to save, and records how each answered."""

import asyncio
import math
from contextlib import suppress
from datetime import timedelta

from changeover.api.results import Saved
from changeover.execution.context import Context
from changeover.kinds import pods, ray
from changeover.kube.client import ApiError, in_batches
from changeover.kube.snapshot import Gone
from changeover.kube.view import View
from changeover.objects import Obj, age, dig, uid
from changeover.plans import endings, suspend
from changeover.plans.work import Work, why_unresumable
from changeover.ray import agent
from changeover.ray.dashboard import ENDED, Ray
from changeover.ray.survey import Survey
from changeover.records import Stop
from changeover.stopping import checkpoint_command, logs
from changeover.words import span

DEADLINE_MARGIN = 10
"""How many seconds after our own deadline the kubelet ends the pods."""


class Notice:
    """Follows the agent's reports. Whatever goes wrong, the jobs keep their time unless their head is gone."""

    def __init__(self, ctx: Context, stop: Stop) -> None:
        self.ctx, self.stop = ctx, stop
        self.survey: Survey | None = None
        self.pods: list[Obj] = []
        self.states: dict[str, Obj] = {job: {} for job in filter(None, [self.stop.job])}
        self.in_sight = False

    @property
    def left(self) -> float:
        assert self.stop.deadline
        return max(0, (self.stop.deadline - self.ctx.kube.now()).total_seconds())

    async def answered(self, view: View) -> str | None:
        assert self.stop.cluster
        self.pods = await self.ctx.pods(self.stop.pods, view)
        head = ray.head(self.pods, self.stop.cluster.name)
        if not head or pods.ended(head):
            self.in_sight = False
            return None
        try:
            self.survey = self.survey or await self._give(await Ray.connect(self.ctx.kube, head))
            waiting = await self._follow(self.survey)
        except ApiError as error:
            self.in_sight = False
            await asyncio.sleep(max(0.5, error.retry_after))
            return f"cannot see the job ({error}); {span(self.left)} left"
        if waiting:  # ask less often the longer it takes
            await asyncio.sleep(min(self.left, 1, (self.stop.timeout - self.left) / 200))
        return waiting

    async def _give(self, cluster: Ray) -> Survey:
        op, saving = self.ctx.op, self.stop.saving
        if op.action == "guard":  # it arrives after the commit point, so the command has not run yet
            with suppress(Gone):
                if command := suspend.command(await self.ctx.target(), None):
                    failure = await checkpoint_command.run(self.ctx, self.stop, cluster, command, self.left)
                    self.ctx.note(*filter(None, [failure]))
                    saving.max_loss = saving.max_loss if failure else "any"
        survey = await Survey.start(self.ctx.kube, cluster, self.ctx.agent_id, self.stop, self.pods)
        await survey.agent.go(seconds=self.left, waits=not saving.waited_in_vain)
        self.states = {job: {} for job in survey.running}
        return survey

    async def _follow(self, survey: Survey) -> str | None:
        if not survey.running and not await survey.agent.exists():
            return None
        report = await survey.agent.report()
        if "error" in report:
            self.in_sight = False
            self.ctx.note(f"our agent failed ({report['error']})")
            jobs = await agent.user_jobs(survey.agent.ray, self.stop.job)
            return f"our agent failed; {span(self.left)} left" if any(j["status"] not in ENDED for j in jobs) else None
        if "stopping" in report:
            self.in_sight = True
            self.states |= report["stopping"]
            if all(state.get("ended") for state in report["stopping"].values()):
                return None
        return f"the job is saving; {span(round(self.left))} left"

    async def outcomes(self, late: bool) -> list[Saved]:
        unseen = {} if self.survey or self.states else {"any": "Ray could not be reached"}
        for job in self.survey.jobs if self.survey else []:
            if not job["submission_id"] and job["status"] == "RUNNING":
                unseen[job["job_id"]] = "it was not submitted as a Ray job, so it got no notice"
        saved = [await self._outcome(job, state, late) for job, state in self.states.items()]
        return saved + [endings.unseen(job, why, self.stop.saving) for job, why in unseen.items()]

    async def _outcome(self, job: str, state: Obj, late: bool) -> Saved:
        if not state.get("ended"):
            outcome = "cut" if late and self.in_sight else "unknown"
            state = state | {"outcome": outcome, "seconds": self.stop.timeout - self.left}
        if self.ctx.op.action == "guard" and (why := why_unresumable(Work.model_validate(state), self.pods)):
            state = state | {"outcome": "unknown", "detail": why, "loss": None}  # any other has refused it already
        saved = endings.of_ray_job(job, state, self.stop.saving)
        if saved.outcome == "crashed" and saved.detail and self.survey:
            settings = [found.get("runtime_env") or {} for found in self.survey.jobs]
            saved.detail = await logs.without_secrets(self.ctx, saved.detail, self.survey.agent.ray.head, *settings)
        return saved


async def set_pod_deadlines(ctx: Context, stop: Stop) -> None:
    """If every worker dies now, the kubelet ends the pods at the deadline. This cannot be undone."""
    assert stop.deadline
    if not stop.holds:  # its operator is still in charge, and would replace them
        return
    ends_at = stop.deadline + timedelta(seconds=DEADLINE_MARGIN)

    async def limit(pod: Obj) -> None:
        seconds = max(1, math.ceil(age(pod["status"]["startTime"], ends_at)))
        if seconds < pod["spec"].get("activeDeadlineSeconds", math.inf) - 2:
            body = {"metadata": {"uid": uid(pod)}, "spec": {"activeDeadlineSeconds": seconds}}
            await ctx.kube.send_patch(pod, body)

    while True:
        try:
            listed = await ctx.pods(stop.pods)
            await in_batches(limit(p) for p in listed if dig(p, "status", "startTime") and not pods.ended(p))
            return
        except ApiError as error:
            if not error.transient or ctx.kube.now() > stop.deadline:
                ctx.note(f"its pods could not be given a deadline of their own: {error}")
                return
            await asyncio.sleep(max(0.2, error.retry_after))

"""Looks at a cluster's running Ray jobs, through the agent. A suspend and `--dry-run` both begin with this."""

import asyncio
import time
from collections.abc import Callable
from typing import Self

from changeover.api.errors import Refused
from changeover.kinds import pods
from changeover.kube.client import ApiError, Kube
from changeover.kube.pod_logs import logged_saves
from changeover.objects import Obj, controller
from changeover.plans.endings import LATE
from changeover.plans.work import Work
from changeover.ray.agent import Agent, user_jobs
from changeover.ray.dashboard import Ray
from changeover.records import Stop
from changeover.words import span

POLL_SECONDS = 0.05
LEAST_START_SECONDS = 120.0
"""The agent gets this long to start on a busy head, or the checkpoint timeout if that is longer."""


class Survey:
    def __init__(self, jobs: list[Obj], agent: Agent) -> None:
        self.jobs, self.agent = jobs, agent
        self.running = running(jobs)

    @classmethod
    async def start(
        cls, kube: Kube, cluster: Ray, operation: str, stop: Stop, run_pods: list[Obj], *, pauses: bool = True
    ) -> Self:
        """Starts the agent if a job is running. With `pauses`, Ray Train waits at its next checkpoint."""
        jobs, saving = await user_jobs(cluster, stop.job), stop.saving
        if saving.log and stop.job and saving.earlier_saves is None:
            saving.earlier_saves = await _earlier_saves(kube, run_pods, saving.log)
        agent = Agent(
            cluster,
            operation,
            "Checkpoint",
            operation=operation,
            jobs=running(jobs),
            signal_name=saving.signal,
            log_text=saving.log,
            logged_at=saving.earlier_saves or [],
            max_loss=None if saving.max_loss == "any" else saving.max_loss,
            late=LATE,
            lifetime=3 * stop.timeout + 600,
            pauses=pauses,
        )
        if running(jobs):
            await agent.start()
        return cls(jobs, agent)

    async def work(self, seconds: float, say: Callable[[str], None]) -> dict[str, Work]:
        """The agent's latest view of each job. Refuses if it cannot work, or does not start in this time."""
        deadline = time.monotonic() + (seconds := max(seconds, LEAST_START_SECONDS))
        while self.running:
            report = await self.agent.report()
            if "error" in report:
                raise Refused(
                    f"our agent cannot work in this cluster ({report['error']}), as the log of the Ray job "
                    f"{self.agent.job} shows; to stop the work without saving it, use --no-checkpoint"
                )
            if "work" in report:
                return {job: Work.model_validate(facts) for job, facts in report["work"].items()}
            if time.monotonic() > deadline:
                raise Refused(f"our agent did not start in {span(seconds)}: the head may be busy, so try again")
            say("starting our agent in the cluster")
            await asyncio.sleep(POLL_SECONDS)
        return {}


def running(jobs: list[Obj]) -> dict[str, str | None]:
    return {j["submission_id"]: j["job_id"] for j in jobs if j["submission_id"] and j["status"] == "RUNNING"}


async def _earlier_saves(kube: Kube, run_pods: list[Obj], text: str) -> list[float]:
    """Ray's logs have no times. KubeRay's submitter copies the driver's, and the kubelet stamps that copy."""
    for pod in filter(pods.running, run_pods):
        containers = [container["name"] for container in pod["spec"]["containers"]]
        if controller(pod).get("kind") == "Job" or pods.SUBMITTER in containers:
            try:
                container = pods.SUBMITTER if pods.SUBMITTER in containers else containers[0]
                return [at.timestamp() for at in await logged_saves(kube, pod, container, text)][-20:]
            except ApiError:
                break  # the wait then begins as if there had been no save yet
    return []

"""What the worker's background loops share. Each serves one namespace, so that a broken one stops no other.

Any number of workers may run them at once. A workflow's id is derived from its cause, so Temporal starts it once.
"""

import asyncio
import logging
import random
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import ClassVar

from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError
from temporalio.worker import Worker

from changeover import metrics
from changeover.api.errors import Failed
from changeover.kube.client import Kube
from changeover.kube.view import View
from changeover.lock.problems import Problem, isolated
from changeover.objects import Obj, namespace, ref

log = logging.getLogger(__name__)

ROUND_SECONDS = 2.0
WATCH_SECONDS = (450, 750)
"""Each loop takes a time in this range, so that they do not all list at once."""
LOG_AGAIN_SECONDS = 600.0

Subject = tuple[str, str]
"""A problem's namespace and object."""


class Loop(ABC):
    name: ClassVar[str]

    def __init__(self, kube: Kube, worker: Worker, scope: str) -> None:
        self.kube, self.worker, self.scope = kube, worker, scope
        self.serving = False
        """Whether the last round could read the namespace."""
        self.problems: dict[Subject, Problem] = {}
        """What went wrong in the last round."""
        self._found: dict[Subject, Problem] = {}
        self._failed_at: dict[Subject, float] = {}
        self._logged_at: dict[Subject, float] = {}

    @abstractmethod
    async def round(self, view: View) -> None:
        """Does what is due. The work on each object goes through `attempt`."""

    async def pause(self, view: View) -> None:
        view.follow()
        await asyncio.sleep(ROUND_SECONDS)

    async def run(self) -> None:
        async with View(self.kube, random.randint(*WATCH_SECONDS)) as view:
            while True:
                self._found = {}
                with isolated(self._record, self.scope):
                    await self.round(view)
                self._publish()
                if self.serving:
                    await self.pause(view)
                else:
                    view.forget()
                    await asyncio.sleep(ROUND_SECONDS)

    async def attempt(self, obj: Obj, work: Callable[[], Awaitable[object]]) -> None:
        """An object that has just failed is left alone for a while, since rounds can come as fast as events."""
        subject = namespace(obj), ref(obj)
        if subject in self.problems and time.monotonic() - self._failed_at[subject] < ROUND_SECONDS:
            self._found[subject] = self.problems[subject]
            return
        with isolated(self._record, *subject):
            await work()

    def _record(self, problem: Problem) -> None:
        subject = problem.namespace, problem.object
        self._found[subject], self._failed_at[subject] = problem, time.monotonic()

    def _publish(self) -> None:
        self.problems, self.serving = self._found, (self.scope, "") not in self._found
        metrics.LOOP_PROBLEMS.labels(self.name, self.scope or "*").set(len(self.problems))
        self._failed_at = {subject: self._failed_at[subject] for subject in self.problems}
        self._logged_at = {s: at for s, at in self._logged_at.items() if time.monotonic() - at < LOG_AGAIN_SECONDS}
        for subject in self.problems.keys() - self._logged_at.keys():
            log.warning("%s: %s", self.name, self.problems[subject])
            self._logged_at[subject] = time.monotonic()

    async def start_workflow(self, workflow: str, name: str, argument: object, summary: str) -> None:
        try:
            with suppress(WorkflowAlreadyStartedError):
                await self.worker.client.start_workflow(
                    workflow,
                    argument,
                    id=name,
                    task_queue=self.worker.task_queue,
                    static_summary=summary,
                    id_reuse_policy=WorkflowIDReusePolicy.ALLOW_DUPLICATE_FAILED_ONLY,
                )
                log.info("started %s", name)
        except RPCError as error:
            raise Failed(f"cannot start {workflow}: {error.message}") from None

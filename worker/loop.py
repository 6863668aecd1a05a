"""What the worker's background loops share.

Any number of workers may run them at once. A workflow's id is derived from its cause, so Temporal starts it once.
"""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress

from temporalio.client import Client
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError

from changeover.kube.client import Kube
from changeover.kube.view import View

log = logging.getLogger(__name__)

ROUND_SECONDS = 2.0


class Loop(ABC):
    def __init__(self, kube: Kube, client: Client, task_queue: str, scopes: Callable[[], list[str]]) -> None:
        self.kube, self.client, self.task_queue, self.scopes = kube, client, task_queue, scopes

    @abstractmethod
    async def round(self, view: View) -> None:
        """Does what is due, and waits until more may be."""

    async def run(self) -> None:
        async with View(self.kube) as view:
            while True:
                try:
                    await self.round(view)
                except Exception as error:
                    log.warning("cannot watch (is the worker limited to namespaces that it was not told?): %s", error)
                    await asyncio.sleep(ROUND_SECONDS)

    async def start_workflow(self, workflow: str, name: str, argument: object, summary: str) -> None:
        with suppress(WorkflowAlreadyStartedError):
            await self.client.start_workflow(
                workflow,
                argument,
                id=name,
                task_queue=self.task_queue,
                static_summary=summary,
                id_reuse_policy=WorkflowIDReusePolicy.ALLOW_DUPLICATE_FAILED_ONLY,
            )
            log.info("started %s", name)

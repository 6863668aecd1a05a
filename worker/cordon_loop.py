"""Uncordons what an evacuation cordoned, if its workflow was terminated and so could not."""

import asyncio
from contextlib import suppress
from functools import partial

from temporalio.client import WorkflowExecutionStatus
from temporalio.service import RPCError

from changeover import names
from changeover.kube import nodes
from changeover.kube.client import ApiError
from changeover.kube.view import View
from changeover.objects import Obj, annotation, name
from changeover.worker.loop import Loop

NO_RIGHTS_SECONDS = 300


class CordonLoop(Loop):
    name = "cordon"

    async def round(self, view: View) -> None:
        try:
            cordoned = await view.list(nodes.CORDONED_BY_US)
        except ApiError as error:
            if error.status != 403:
                raise
            await asyncio.sleep(NO_RIGHTS_SECONDS)  # they are optional
            return
        for node in cordoned:
            await self.attempt(node, partial(self._uncordon_if_orphaned, node))

    async def pause(self, view: View) -> None:
        await view.changed(5)

    async def _uncordon_if_orphaned(self, node: Obj) -> None:
        evacuation = annotation(node, names.CORDONED)
        with suppress(RPCError):  # it may be on another Temporal, whose own workers see to it
            if (
                await self.worker.client.get_workflow_handle(evacuation).describe()
            ).status != WorkflowExecutionStatus.RUNNING:
                await nodes.end_cordon(self.kube, name(node), evacuation, uncordon=True)

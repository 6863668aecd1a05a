"""Presents our activities to Temporal: with heartbeats, and with their errors as Temporal's."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pydantic import BaseModel
from temporalio import activity
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError

from changeover import metrics
from changeover.activities import firings
from changeover.activities.fleet import FleetActivities
from changeover.execution.activity import ACTIVITIES, ERRORS, Activity, NotYet, Reply, perform
from changeover.execution.context import Context
from changeover.kube.client import Kube
from changeover.lock.held import Lock
from changeover.lock.record import Operation, Phase

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 1.0
"""A cancel reaches an activity only in the answer to a heartbeat."""


class Activities:
    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        self._temporal_id: str | None = None

    def all(self) -> list[Callable[..., Any]]:
        return [*FleetActivities(self._kube).all(), *firings.ACTIVITIES, *map(self._define, ACTIVITIES)]

    def _define[In: BaseModel, Out](self, ours: Activity[In, Out]) -> Callable[..., Any]:
        async def run(op: Operation, order: In) -> Reply[Out]:
            try:
                with metrics.STEP_SECONDS.labels(ours.function.__name__).time():
                    return await self._run(ours, op, order)
            except tuple(ERRORS.values()) as error:
                kind = next(kind for kind in type(error).__mro__ if kind in ERRORS.values())
                raise ApplicationError(str(error), type=kind.__name__, non_retryable=True) from None
            except Exception as error:
                # A fault of ours. Past the commit point it is retried, so that a mended worker can finish.
                log.exception("%s broke", ours.name)
                message = f"{type(error).__name__} in {ours.name}; see the worker's log"
                raise ApplicationError(message, type="Failed", non_retryable=not op.phase.must_finish) from None

        run.__annotations__ = {"op": Operation, "order": ours.input_type, "return": ours.reply_type}
        return activity.defn(name=ours.name)(run)

    async def _run[In: BaseModel, Out](self, ours: Activity[In, Out], op: Operation, order: In) -> Reply[Out]:
        said = ""

        def say(text: str) -> None:
            nonlocal said
            said = text

        async def beat() -> None:
            while True:
                await asyncio.sleep(HEARTBEAT_SECONDS)
                activity.heartbeat(said)

        # All three times are by Temporal's clock, which this machine's may not agree with.
        waited = op.waited + (activity.info().started_time - activity.info().scheduled_time).total_seconds()
        lock, reply = Lock(self._kube, op), ours.reply_type()
        heart = asyncio.create_task(beat())
        try:
            op.claim.temporal = await self._identify_temporal()
            reply.value = await perform(ours, Context(self._kube, op, lock, say, time.monotonic() - waited), order)
        except NotYet as waiting:
            reply.waiting_for = str(waiting)
        except asyncio.CancelledError:
            if not ((why := activity.cancellation_details()) and why.cancel_requested):
                raise
            reply.waiting_for = said
        finally:
            heart.cancel()
        reply.uid, reply.notes = op.uid, lock.notes
        if lock.saved:
            reply.to_undo = lock.holder.cleanups if lock.holder.phase is Phase.PREPARING else []
        return reply

    async def _identify_temporal(self) -> str:
        if self._temporal_id is None:
            client = activity.client()
            with suppress(RPCError):
                found = await client.workflow_service.describe_namespace(
                    DescribeNamespaceRequest(namespace=client.namespace)
                )
                self._temporal_id = found.namespace_info.id[:8]
        return self._temporal_id or ""

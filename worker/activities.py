"""Presents our steps to Temporal as activities."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any

from temporalio import activity
from temporalio.exceptions import ApplicationError

from changeover import metrics
from changeover.api.errors import Failed, Refused
from changeover.api.requests import Fleet
from changeover.execution.activity import STEPS, Step, perform
from changeover.kube.client import Kube
from changeover.lock.lease import Overtaken
from changeover.planner import members as fleet
from changeover.records import Operation
from changeover.worker import firings
from changeover.workflows.fleet import SELECT

log = logging.getLogger(__name__)


def activities(kube: Kube) -> list[Callable[..., Any]]:
    @activity.defn(name=SELECT)
    async def select(request: dict[str, Any]) -> list[dict[str, Any]]:
        try:
            return [m.model_dump(exclude_defaults=True) for m in await fleet.select(kube, Fleet.parse(request))]
        except Refused as error:
            raise ApplicationError(str(error), type="Refused", non_retryable=True) from None

    return [select, *firings.ACTIVITIES, *(_bind(step, kube) for step in STEPS)]


def _bind(step: Step, kube: Kube) -> Callable[..., Any]:
    @activity.defn(name=step.name)
    async def run(value: dict[str, Any]) -> dict[str, Any]:
        op, waiting = Operation.model_validate(value), ""

        def say(text: str) -> None:
            nonlocal waiting
            waiting = text

        async def beat() -> None:
            while True:
                await asyncio.sleep(1)
                activity.heartbeat(waiting)

        # Both times are by Temporal's clock, which this machine's may not agree with.
        began = time.monotonic() - (activity.info().started_time - activity.info().scheduled_time).total_seconds()
        heart = asyncio.create_task(beat())
        try:
            with metrics.STEP_SECONDS.labels(step.stored_as).time():
                op = await perform(step, kube, op, say, began)
        except (Refused, Failed, Overtaken) as error:
            kind = next(k for k in (Refused, Failed, Overtaken) if isinstance(error, k)).__name__
            raise ApplicationError(str(error), type=kind, non_retryable=True) from None
        except Exception as error:
            # A fault of ours. Past the commit point it is retried, so that a mended worker can finish.
            log.exception("%s broke", step.name)
            message = f"{type(error).__name__} in {step.name}; see the worker's log"
            raise ApplicationError(message, type="Failed", non_retryable=not op.must_finish) from None
        finally:
            heart.cancel()
        return op.model_dump(mode="json", exclude_defaults=True)

    return run

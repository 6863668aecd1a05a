"""Recovery with no Temporal: the same sequences, with each step called directly."""

import asyncio
import uuid
from collections.abc import Callable

from changeover.activities.step import Step, perform
from changeover.api.errors import Refused
from changeover.api.results import Result
from changeover.kube.client import Kube
from changeover.lock import lease
from changeover.objects import Query, now, query
from changeover.records import EXPIRY, Ledger, Operation, Ticket
from changeover.words import span
from changeover.workflows.recover import recover
from changeover.workflows.runner import Turn
from changeover.workflows.sequences import undo

Say = Callable[[str], None]


class Directly(Turn):
    def __init__(self, op: Operation, kube: Kube, say: Say) -> None:
        super().__init__(op)
        self._kube, self._say, self._said = kube, say, ""

    async def do(self, step: Step, until: Callable[[], bool] | None = None) -> None:
        self.say(step.summary)
        must_finish, self.op = self.op.must_finish, await perform(step, self._kube, self.op, self.say, now())
        self.op.must_finish = must_finish

    def say(self, text: str) -> None:
        if text != self._said:
            self._said = text
            self._say(f"{self.op.result.target}: {text}")


async def release(kube: Kube, scope: str, say: Say, *, target: str | None = None, force: bool = False) -> list[Result]:
    """Finishes or undoes each operation whose turn has expired, or with `force`, each that holds one."""
    orphans = []
    for obj in await kube.list(Query("Lease", scope, labels=lease.BUSY)):
        try:
            ledger = Ledger.on(obj)
        except Refused as error:
            say(str(error))
            continue
        if target not in (None, ledger.target):
            continue
        if expired := [ticket.run_id for ticket in ledger.queue if ticket.expired]:
            await lease.update(kube, query(obj), lambda fresh, runs=expired: lease.drop(fresh, runs))  # type: ignore[misc]
        if (op := ledger.holder) and (force or op.ticket.expired):
            orphans.append(op)
        elif op and target:
            raise Refused(
                f"{op.ticket.workflow_id} still holds it. A turn expires {span(EXPIRY.total_seconds())} after its "
                "worker stops; --force takes it now"
            )
    return list(await asyncio.gather(*(_recover(kube, op, say) for op in orphans)))


async def _recover(kube: Kube, op: Operation, say: Say) -> Result:
    op.taken_from = op.ticket.run_id
    op.ticket = Ticket(workflow_id="changeover release", run_id=str(uuid.uuid4()), started=now())
    return await Directly(op, kube, say).run(recover, undo)

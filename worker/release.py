"""Recovery with no Temporal: the same sequences, with each step called directly."""

import asyncio
import time
import uuid
from collections.abc import Callable
from functools import partial

from changeover.api.errors import Refused
from changeover.api.results import Result
from changeover.execution.activity import Step, perform
from changeover.kube.client import Kube
from changeover.lock import lease
from changeover.lock.problems import Problem, Report, isolated
from changeover.objects import Query, namespace, now, query, ref
from changeover.records import EXPIRY, Claim, LockRecord, Operation
from changeover.words import span
from changeover.workflows.recover import recover
from changeover.workflows.restart import undo_roll_or_stop
from changeover.workflows.runner import Runner

Say = Callable[[str], None]


class Directly(Runner):
    def __init__(self, op: Operation, kube: Kube, say: Say) -> None:
        super().__init__(op)
        self._kube, self._say, self._said = kube, say, ""

    async def do(self, step: Step, until: Callable[[], bool] | None = None) -> None:
        self.say(step.summary)
        must_finish, self.op = self.op.must_finish, await perform(step, self._kube, self.op, self.say, time.monotonic())
        self.op.must_finish = must_finish

    def say(self, text: str) -> None:
        if text != self._said:
            self._said = text
            self._say(f"{self.op.result.target}: {text}")


async def release(
    kube: Kube, scope: str, say: Say, report: Report, *, target: str | None = None, force: bool = False
) -> list[Result]:
    """Finishes or undoes each operation whose lock has expired, or with `force`, each that has one."""
    orphans = []
    for obj in await kube.list(Query("Lease", scope, labels=lease.BUSY)):
        try:
            record = LockRecord.on(obj)
        except Refused as error:
            if target:  # it cannot be told whose lock this is
                say(str(error))
            else:
                report(Problem(namespace=namespace(obj), object=ref(obj), reason=str(error)))
            continue
        if target not in (None, record.target):
            continue
        if expired := [ticket.run_id for ticket in record.queue if ticket.expired]:
            with isolated(report, namespace(obj), ref(obj)):
                await lease.update(kube, query(obj), partial(lease.drop, runs=expired))
        if (op := record.holder) and (force or op.ticket.expired):
            orphans.append(op)
        elif op and target:
            raise Refused(
                f"{op.ticket.workflow_id} still has its lock, which expires {span(EXPIRY.total_seconds())} after its "
                "worker stops; --force takes it now"
            )
    return list(filter(None, await asyncio.gather(*(_recover(kube, op, say, report) for op in orphans))))


async def _recover(kube: Kube, op: Operation, say: Say, report: Report) -> Result | None:
    op.taken_from = op.ticket.run_id
    op.ticket = Claim(workflow_id="changeover release", run_id=str(uuid.uuid4()), started=now())
    with isolated(report, op.namespace, op.result.target):
        return await Directly(op, kube, say).run(recover, undo_roll_or_stop)
    return None

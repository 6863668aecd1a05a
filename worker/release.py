"""Recovery with no Temporal: the two activities of the `Recover` workflow, called directly."""

import asyncio
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from changeover.activities.cleanup import recover
from changeover.activities.lock import release_lock
from changeover.api.errors import Refused
from changeover.api.results import Result
from changeover.execution.activity import perform
from changeover.execution.context import Context
from changeover.kube.client import Kube
from changeover.lock import lease
from changeover.lock.held import Lock, LockLost
from changeover.lock.problems import Problem, Report, isolated
from changeover.lock.record import EXPIRY, Claim, LockRecord, Orphan
from changeover.objects import Query, namespace, query, ref
from changeover.words import span

Say = Callable[[str], None]


async def release(
    kube: Kube, scope: str, say: Say, report: Report, *, target: str | None = None, force: bool = False
) -> list[Result]:
    """Finishes or undoes each operation whose lock has expired, or with `force`, each that has one."""
    orphans = []
    for obj in await kube.list(Query("Lease", scope, labels=lease.BUSY)):
        try:
            record = lease.record_on(obj)
        except Refused as error:
            if target:  # it cannot be told whose lock this is
                say(str(error))
            else:
                report(Problem(namespace=namespace(obj), object=ref(obj), reason=str(error)))
            continue
        if target not in (None, record.target):
            continue
        if expired := [claim.run_id for claim in record.queue if claim.expired(kube.now())]:
            with isolated(report, namespace(obj), ref(obj)):
                await lease.update(kube, query(obj), partial(LockRecord.drop_from_queue, run_ids=expired))
        if (holder := record.holder) and (force or holder.claim.expired(kube.now())):
            orphans.append(lease.orphan(obj, holder))
        elif holder and target:
            expiry = span(EXPIRY.seconds + round(holder.claim.idle_seconds))
            raise Refused(
                f"{holder.claim.workflow_id} still has its lock, which expires {expiry} after its worker stops; "
                "--force takes it now"
            )
    return list(filter(None, await asyncio.gather(*(_recover(kube, each, say, report) for each in orphans))))


async def _recover(kube: Kube, orphan: Orphan, say: Say, report: Report) -> Result | None:
    said = ""

    def say_if_new(text: str) -> None:
        nonlocal said
        if text != said:
            said = text
            say(f"{orphan.target}: {text}")

    op = orphan.operation(Claim(id="", workflow_id="changeover release", run_id=str(uuid.uuid4()), started=kube.now()))
    ctx = Context(kube, op, Lock(kube, op), say_if_new)
    with isolated(report, orphan.namespace, orphan.target), suppress(LockLost):  # a worker was quicker
        outcome = await perform(recover, ctx, orphan)
        await perform(release_lock, ctx, outcome)
        return outcome.result
    return None

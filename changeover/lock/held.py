"""The lock, as its holder sees it."""

from changeover.kube.client import ApiError, Kube
from changeover.lock import lease, waiting
from changeover.lock.cleanups import AnyCleanup, Cleanup
from changeover.lock.facts import AnyFact
from changeover.lock.record import RENEW, Holder, LockRecord, Operation, Phase, Wait
from changeover.objects import Obj


class LockLost(Exception):
    """Recovery, or another run of this workflow, has the operation's lock or has ended the operation."""


class Lock:
    """Changes to `holder` reach the Lease with the next `save`.

    If the Lease is deleted, as with its namespace, nobody else can finish the work. The operation then goes on alone.
    """

    def __init__(self, kube: Kube, op: Operation) -> None:
        self._kube, self._op = kube, op
        self._lease: Obj | None = None
        self.holder = Holder(claim=op.claim, result=op.blank_result(), agent_id=op.claim.run_id)
        self.notes: list[str] = []
        """For the result."""
        self.saved = False

    def _ours(self, record: LockRecord) -> Holder:
        if not (record.holder and record.is_held_by(self._op.claim)) or record.holder.step > self._op.step:
            raise LockLost
        return record.holder

    async def _renew(self, step: str, wait: Wait | None) -> tuple[Obj | None, Holder]:
        holder = self.holder

        def renew(record: LockRecord) -> None:
            nonlocal holder
            holder = self._ours(record)
            claim, now, idle = holder.claim, self._kube.now(), self._op.claim.idle_seconds
            due = not claim.renewed or now - claim.renewed > RENEW or idle > claim.idle_seconds + RENEW.seconds
            if over := bool(record.waiting and record.waiting.step != step):
                record.waiting = None
            if (wait and waiting.note(record, wait, renewing=due)) or due or over:
                claim.renewed, claim.idle_seconds = now, idle

        return await lease.update(self._kube, lease.where(self._op.namespace, self._op.uid), renew), holder

    async def load(self, step: str, wait: Wait | None = None) -> None:
        """Raises LockLost, or reads `holder` afresh. It also renews the lock, if that is due."""
        self._lease, self.holder = await self._renew(step, wait)

    async def keep(self, wait: Wait) -> None:
        """Raises LockLost, or renews the lock if that is due, and leaves there what the holder waits for."""
        await self._renew(wait.step, wait)

    def owe[C: AnyCleanup](self, cleanup: C) -> C:
        """The cleanup of this kind that is owed, with whatever progress it has noted. If none is, this one now is."""
        if owed := self.holder.owed(type(cleanup)):
            return owed
        self.holder.cleanups.append(cleanup)
        return cleanup

    def commit(self, owed: list[AnyCleanup]) -> None:
        """Saving this is the commit point: from then on recovery finishes the operation, and no longer undoes it."""
        self.holder.cleanups = owed
        if self.holder.phase is not Phase.UNDOING:
            self.holder.phase = Phase.COMMITTED

    def uncommit(self, owed: list[AnyCleanup]) -> None:
        """Only if the change that was committed to could not be made."""
        self.holder.phase, self.holder.cleanups = Phase.PREPARING, owed

    def skip_to(self, cleanup: Cleanup) -> None:
        """Cleanups are done in order, so to begin one is to have finished those before it."""
        kinds: list[type[Cleanup]] = [type(owed) for owed in self.holder.cleanups]
        if type(cleanup) in kinds:
            del self.holder.cleanups[: kinds.index(type(cleanup))]

    def learn(self, *learned: AnyFact) -> None:
        self.holder.facts = [*(fact for fact in self.holder.facts if type(fact) not in map(type, learned)), *learned]

    async def save(self, *learned: AnyFact) -> None:
        self.learn(*learned)
        holder = self.holder
        holder.result.note(*self.notes)
        holder.revision, holder.step = holder.revision + 1, self._op.step

        def replace(record: LockRecord) -> None:
            if self._ours(record).revision >= holder.revision:
                raise ApiError(409, "another attempt at this step has gone further")
            holder.claim.renewed = self._kube.now()
            record.holder = holder

        where = lease.where(self._op.namespace, self._op.uid)
        self._lease, self.saved = await lease.update(self._kube, where, replace, self._lease), True

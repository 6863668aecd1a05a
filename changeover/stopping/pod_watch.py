"""Watches a TrainJob's or JobSet's pods answer the kubelet's signal. Their logs and exit statuses go when they do."""

import asyncio
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Self

from changeover.api.results import Saved
from changeover.execution.context import Context
from changeover.kinds import pods
from changeover.kube import pod_logs
from changeover.kube.client import ApiError
from changeover.kube.snapshot import Gone
from changeover.objects import Obj, Query, deleting, dig, label, name, uid
from changeover.plans import containers, endings
from changeover.plans.endings import Ending
from changeover.records import Stop
from changeover.stopping import logs
from changeover.words import count, span

PAST_GRACE = 15.0
"""How long after its grace period we wait to see a container end. Its node may be down."""
LAST_LINES_SECONDS = 2.0


@dataclass
class Watched:
    pod: Obj
    gone: bool = False
    signalled_at: datetime | None = None
    terminated: Obj | None = None
    lines: deque[tuple[datetime, str]] = field(default_factory=lambda: deque(maxlen=logs.LINES))
    saved_at: datetime | None = None
    followed: bool = False
    """Whether its log is read."""

    def see(self, pod: Obj) -> None:
        self.pod, metadata = pod, pod["metadata"]
        if deleting(pod) and not self.signalled_at:
            grace = timedelta(seconds=metadata.get("deletionGracePeriodSeconds", 0))
            self.signalled_at = datetime.fromisoformat(metadata["deletionTimestamp"]) - grace
        status = next((s for s in pods.statuses(pod) if s["name"] == containers.trainer(pod)["name"]), None)
        # A container that crashed before the signal may yet be started again.
        if (state := dig(status, "state", "terminated")) and (deleting(pod) or pods.ended(pod)):
            self.terminated = self.terminated or state

    @property
    def seconds(self) -> float:
        finished = dig(self.terminated, "finishedAt")
        if not (finished and self.signalled_at):
            return 0
        return max(0, (datetime.fromisoformat(finished) - self.signalled_at).total_seconds())

    def ending(self) -> Ending:
        if not self.terminated or self.terminated.get("reason") == "ContainerStatusUnknown":
            return endings.UNSEEN
        output = "".join(f"{line}\n" for at, line in self.lines if not self.signalled_at or at >= self.signalled_at)
        status, reason = self.terminated["exitCode"], self.terminated.get("reason", "")
        if reason == "OOMKilled" or not endings.ran_under_launcher(containers.launcher(self.pod), status, output):
            return endings.of_container(status, reason, output)
        return endings.of_launcher(status, output, out_of_time=self.seconds > containers.seconds_to_save(self.pod))


class PodWatch:
    def __init__(self, ctx: Context, stop: Stop) -> None:
        self.ctx, self.stop = ctx, stop
        self.watched: dict[str, Watched] = {}
        self._changed = asyncio.Event()
        self._watches: list[asyncio.Task[None]] = []
        self._readers: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        queries = [Query("Pod", self.ctx.op.namespace, labels=labels) for labels in self.stop.pods]
        listings = [await self.ctx.kube.listing(where) for where in queries]
        for pod in (pod for listed, _ in listings for pod in listed):
            if pods.running(pod) or (deleting(pod) and pods.ended(pod)):
                self.watched.setdefault(uid(pod), Watched(pod)).see(pod)
        for where, (_, version) in zip(queries, listings, strict=True):
            self._watches.append(asyncio.create_task(self._follow(where, version)))
        for pod in pod_logs.followed([each.pod for each in self.watched.values()]):
            self._readers.append(asyncio.create_task(self._read_log(self.watched[uid(pod)])))
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in (tasks := [*self._watches, *self._readers]):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _follow(self, where: Query, version: str) -> None:
        """Takes every event, as the last may be the only one that holds the exit status."""
        while True:
            try:
                async for event, pod in self.ctx.kube.watch(where, version, seconds=3600):
                    self._see(pod, gone=event == "DELETED")
            except ApiError:
                await asyncio.sleep(0.5)
            with suppress(ApiError):
                listed, version = await self.ctx.kube.listing(where, cached=False)
                current = {uid(pod): pod for pod in listed}
                for key, each in self.watched.items():
                    self._see(current.get(key, each.pod), gone=key not in current)

    def _see(self, pod: Obj, gone: bool) -> None:
        if each := self.watched.get(uid(pod)):
            each.see(pod)
            each.gone = gone
            self._changed.set()

    async def _read_log(self, each: Watched) -> None:
        each.followed = True
        text, params = self.stop.saving.log, {"container": containers.trainer(each.pod)["name"]}
        while True:
            try:
                each.lines.clear()
                seconds = pods.grace(each.pod) + 600
                async for at, line in self.ctx.kube.log(
                    each.pod, seconds, follow="true", tailLines=str(logs.LINES), **params
                ):
                    each.lines.append((at, line))
                    each.saved_at = at if text and text in line else each.saved_at
                return
            except ApiError as error:
                if not error.transient or each.terminated or each.gone:
                    self.ctx.note(f"a pod's log could not be read: HTTP {error.status}")
                    return
                await asyncio.sleep(1)

    async def endings(self) -> list[Saved]:
        """Returns when every container has ended, or should have."""
        grace = max((pods.grace(each.pod) for each in self.watched.values()), default=0)
        with suppress(TimeoutError):
            async with asyncio.timeout(grace + PAST_GRACE):
                while left := sum(not (each.terminated or each.gone) for each in self.watched.values()):
                    self.ctx.say(f"{count(left, 'pod')} still saving, with up to {span(grace)}")
                    self._changed.clear()
                    await self._changed.wait()
        if self._readers:
            await asyncio.wait(self._readers, timeout=LAST_LINES_SECONDS)
        ranked = sorted(((each, each.ending()) for each in self.watched.values()), key=_severity, reverse=True)
        worst = {_group(each.pod): (each, ending) for each, ending in reversed(ranked)}
        saved = [await self._saved(each, ending) for each, ending in worst.values()]
        if (missed := self.stop.saving.pods - len(self.watched)) > 0:
            detail = "they went while no worker was watching"
            saved.append(self._judged(Saved(job=count(missed, "pod"), outcome="unknown", seconds=0, detail=detail)))
        with suppress(Gone):
            await logs.keep(
                self.ctx, {name(e.pod): "\n".join(line for _, line in e.lines) for e, _ in ranked if e.followed}
            )
        return saved

    async def _saved(self, each: Watched, ending: Ending) -> Saved:
        saved = Saved(job=name(each.pod), outcome=ending.outcome, seconds=each.seconds, detail=ending.detail)
        if saved.outcome == "crashed" and saved.detail:
            saved.detail = await logs.without_secrets(self.ctx, saved.detail, each.pod)
        return self._judged(saved)

    def _judged(self, saved: Saved) -> Saved:
        """Any pod's line counts for them all, since only one rank may log it."""
        saving, everyone = self.stop.saving, self.watched.values()
        saved_at = max(filter(None, [saving.logged_at, *(each.saved_at for each in everyone)]), default=None)
        signalled_at = min(filter(None, (each.signalled_at for each in everyone)), default=None)
        if saved_at and signalled_at:
            saved.loss = saved.checkpoint_age = max(0, (signalled_at - saved_at).total_seconds())
            # Kubernetes gives the time of the signal in whole seconds.
            if saved.outcome in ("unknown", "unhandled") and saved_at >= signalled_at + timedelta(seconds=1):
                saved.outcome, saved.detail = "stored", None
        elif saving.wait and saving.max_loss != "any" and not (saving.logged_at or saving.waited_in_vain):
            saved.loss = saving.max_loss  # it had run for no longer than that
        return endings.judge(saved, saving)


def _group(pod: Obj) -> str:
    return label(pod, "jobset.sigs.k8s.io/replicatedjob-name")


def _severity(pair: tuple[Watched, Ending]) -> float:
    """A rank that said nothing counts for less than one that was seen to end well, since often only rank 0 logs."""
    return -float("inf") if pair[1] == endings.SILENT else endings.badness(pair[1].outcome)

"""Is the new version healthy? This compares two versions' requests, and knows nothing of how traffic is moved."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple, Self

from changeover.api.requests import Checks
from changeover.api.results import Data, Verdict
from changeover.plans import statistics
from changeover.words import percent

PLAIN = 1e-4
"""A difference is plain if chance explains it this seldom. It is small because we look again many times."""
PLAIN_AT_LAST = 0.02
"""The same for the one last look at a quiet service."""
SUSPICIOUS = 0.05
LEAST_RISE = 0.01
"""A smaller rise in a rate is nobody's fault, however sure it is."""
LEAST_FAILURES = 3
"""Fewer may be an accident, however spotless the old version is. At the last look, one fewer is enough."""
UNSEEN_RISE = {"errors": 0.05, "rejected": 0.15}
"""To pass, the requests must rule out a rise of this much."""
BENEFIT_OF_THE_DOUBT = 10
"""The old version is in production, so it starts with this many good requests."""
LEAST_TIMED = 20
"""Fewer requests give no p95 to compare with."""
STEADY_TIMED = 1000
"""With fewer, one stall of the old version can raise its p95 enough to hide a new version that is slower."""
_WORDS = {"errors": "failed", "rejected": "got a 4xx"}


class Counts(Data):
    requests: int = 0
    errors: int = 0
    """5xx, streams that broke, and clients that gave up before any answer."""
    rejected: int = 0
    """4xx."""
    latencies: dict[int, int] = {}
    """For those that succeeded, the time to the first byte. Bucket N holds the times from 2^(N/4) ms."""

    def plus(self, other: Self, sign: int = 1) -> Counts:
        latencies = Counter(self.latencies)
        latencies.update({bucket: sign * number for bucket, number in other.latencies.items()})
        numbers = {key: getattr(self, key) + sign * getattr(other, key) for key in ("requests", "errors", "rejected")}
        return Counts(**{key: max(0, number) for key, number in numbers.items()}, latencies=dict(+latencies))

    @property
    def timed(self) -> int:
        return sum(self.latencies.values())

    @property
    def p95(self) -> float | None:
        return self.quantile(0.95)

    def quantile(self, share: float) -> float | None:
        """In seconds, to within a tenth."""
        seen = 0
        for bucket in sorted(self.latencies):
            if (seen := seen + self.latencies[bucket]) >= share * self.timed:
                return _seconds(bucket + 0.5)
        return None

    def slower_than(self, seconds: float) -> int:
        return sum(number for bucket, number in self.latencies.items() if _seconds(bucket + 0.5) > seconds)


Traffic = dict[str, Counts]
"""By application. Requests that matched no route are under ""."""


def _seconds(bucket: float) -> float:
    return math.pow(2, bucket / 4) / 1000


def since(now: Traffic, start: Traffic) -> Traffic:
    return {app: counts.plus(start.get(app, Counts()), -1) for app, counts in now.items()}


def total(traffic: Traffic) -> Counts:
    result = Counts()
    for counts in traffic.values():
        result = result.plus(counts)
    return result


class Judgement(NamedTuple):
    verdict: Verdict
    reason: str


class _Pair(NamedTuple):
    """One application, or all together."""

    prefix: str
    new: Counts
    old: Counts
    """Since the rollout began."""
    old_meanwhile: Counts
    """In the same time as `new`."""


def judge(new: Traffic, old: Traffic, old_meanwhile: Traffic, limits: Checks, *, last_look: bool = False) -> Judgement:
    whole = _Pair("", total(new), total(old), total(old_meanwhile))
    named = [app for app in new if app]
    pairs = [_Pair(f"in {app}, " * (len(named) > 1), new[app], *_old_side(app, old, old_meanwhile)) for app in named]
    least = LEAST_FAILURES - last_look
    findings = sorted(finding for pair in (*pairs, whole) for finding in _findings(pair, limits, least))
    if findings and findings[0][0] < (PLAIN_AT_LAST if last_look else PLAIN):
        return Judgement("failed", findings[0][1])
    # All applications together can hide a small one that has only begun to fail.
    suspicious = len(pairs) > 1 and any(odds < SUSPICIOUS for pair in pairs for odds, _ in _findings(pair, limits, 1))
    passed = not suspicious and _rules_out_harm(whole, limits)
    return Judgement("passed" if passed else "not enough traffic to tell", _compare(whole, "errors"))


def _old_side(app: str, old: Traffic, old_meanwhile: Traffic) -> tuple[Counts, Counts]:
    """An application that the old version has not served is compared with all that it has."""
    return (old[app], old_meanwhile.get(app, Counts())) if app in old else (total(old), total(old_meanwhile))


def _compare(pair: _Pair, count: str) -> str:
    new, old = getattr(pair.new, count), getattr(pair.old, count)
    return f"{pair.prefix}new: {new} of {pair.new.requests} {_WORDS[count]}; old: {old} of {pair.old.requests}"


def _rate(counts: Counts, count: str) -> float:
    return float(getattr(counts, count) / counts.requests) if counts.requests else 0


def _findings(pair: _Pair, limits: Checks, least_failures: int) -> Iterator[tuple[float, str]]:
    """Each way in which the new version looks worse, after how often chance alone would look so."""
    new, old = pair.new, pair.old
    for count in _WORDS:
        rate = _rate(new, count)
        # An outage of something that both depend on shows in the old version's latest requests.
        shared = getattr(pair.old_meanwhile, count) >= 2 and _rate(pair.old_meanwhile, count) > rate / 2
        has_risen = rate > _rate(old, count) + LEAST_RISE and getattr(new, count) >= least_failures
        if has_risen and not (shared and _old_is_worse_now(pair, count)):
            doubt = 0 if getattr(old, count) else BENEFIT_OF_THE_DOUBT
            odds = statistics.as_uneven(getattr(new, count), new.requests, getattr(old, count), old.requests + doubt)
            yield odds, _compare(pair, count)
    if limits.max_error_rate is not None and _rate(new, "errors") > limits.max_error_rate:
        reason = f"{_compare(pair, 'errors')}, and --max-error-rate is {percent(limits.max_error_rate)}"
        yield statistics.as_many(new.errors, new.requests, limits.max_error_rate), reason
    if (limit := _latency_limit(pair, limits)) and new.p95 and new.p95 > limit:
        before = f"; old: {_milliseconds(old_p95)}" if (old_p95 := _old_times(pair).p95) else ""
        reason = (
            f"{pair.prefix}new: a p95 of {_milliseconds(new.p95)}{before}, and --max-latency is {limits.max_latency}"
        )
        yield statistics.as_many(new.slower_than(limit), new.timed, 0.05), reason


def _old_is_worse_now(pair: _Pair, count: str) -> bool:
    """Whether the old version does worse now than it did before."""
    return _rate(pair.old_meanwhile, count) > _rate(pair.old, count)


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms"


def _old_times(pair: _Pair) -> Counts:
    """From the same time as the new version's if they can be, since a new cluster's start may slow the old one."""
    return next((counts for counts in (pair.old_meanwhile, pair.old) if counts.timed >= LEAST_TIMED), Counts())


def _latency_limit(pair: _Pair, limits: Checks) -> float | None:
    """None if there is none, or if it is relative to an old version that has served too little."""
    if not limits.max_latency:
        return None
    if not limits.latency_factor:
        return float(limits.max_latency.removesuffix("ms")) / 1000
    return old_p95 * limits.latency_factor if (old_p95 := _old_times(pair).p95) else None


def _rules_out_harm(whole: _Pair, limits: Checks) -> bool:
    new, old = whole.new, whole.old
    for count, rise in UNSEEN_RISE.items():
        if statistics.most_rise(getattr(new, count), new.requests, getattr(old, count), old.requests) >= rise:
            return False
    if limits.max_error_rate and statistics.interval(new.errors, new.requests)[1] > limits.max_error_rate:
        return False
    limit = _latency_limit(whole, limits)
    is_fast_enough = bool(limit and new.p95 and new.p95 <= limit and not _may_hide_in_a_stall(whole, limits))
    return not limits.max_latency or is_fast_enough


def _may_hide_in_a_stall(pair: _Pair, limits: Checks) -> bool:
    """Whether the medians differ by more than the factor that is allowed for the p95, on few requests."""
    old, factor = _old_times(pair), limits.latency_factor
    if not factor or old.timed >= STEADY_TIMED:
        return False
    return (pair.new.quantile(0.5) or 0) > factor * (old.quantile(0.5) or 0)

"""The three textbook tests that the analysis needs. SciPy has them, at a hundred megabytes."""

import math
from collections.abc import Iterable
from statistics import NormalDist

_Z = NormalDist().inv_cdf(0.99)


def _log_choose(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)


def _tail(log_terms: Iterable[float]) -> float:
    """The sum of terms that get ever smaller."""
    result = 0.0
    for term in map(math.exp, log_terms):
        if term <= result * 1e-6:
            break
        result += term
    return result


def as_many(bad: int, of: int, rate: float) -> float:
    """The chance of at least this many bad ones, at this rate. It is the binomial test."""
    if bad <= of * rate:
        return 1
    if not rate:
        return 0
    return _tail(_log_choose(of, k) + k * math.log(rate) + (of - k) * math.log1p(-rate) for k in range(bad, of + 1))


def as_uneven(bad: int, of: int, other_bad: int, other_of: int) -> float:
    """The chance that the first sample gets at least this many of the bad ones, at equal rates: Fisher's exact test."""
    if bad * other_of <= other_bad * of:
        return 1
    both = bad + other_bad
    ways = _log_choose(of + other_of, both)
    return _tail(_log_choose(of, k) + _log_choose(other_of, both - k) - ways for k in range(bad, min(of, both) + 1))


def interval(bad: int, of: int) -> tuple[float, float]:
    """Wilson's bounds on a rate, each of which holds 99 times in 100."""
    if not of:
        return 0, 1
    middle, spread = bad + _Z**2 / 2, _Z * math.sqrt(bad * (of - bad) / of + _Z**2 / 4)
    return (middle - spread) / (of + _Z**2), (middle + spread) / (of + _Z**2)


def most_rise(bad: int, of: int, other_bad: int, other_of: int) -> float:
    """Newcombe's upper bound on how much higher the first rate is than the other."""
    rate, other = bad / max(1, of), other_bad / max(1, other_of)
    return rate - other + math.hypot(interval(bad, of)[1] - rate, other - interval(other_bad, other_of)[0])

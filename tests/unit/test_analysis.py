"""The verdicts, on seeded streams of requests that are judged as often as a real canary judges them."""

import random

import pytest

from changeover import Refused, Rollout
from changeover.api.requests import Checks
from changeover.plans import analysis, statistics
from changeover.plans.analysis import Counts
from changeover.plans.shares import pods_for_share

UNSURE = "not enough traffic to tell"


def play(seed, new_rate, old_rate, requests=3000):
    """A third of the requests go to the new version, and the old one had served a hundred before."""
    draw = random.Random(seed).random
    new, old = Counts(), Counts(requests=100, errors=sum(draw() < old_rate for _ in range(100)))
    before = {"app": old.model_copy()}
    for number in range(1, requests):
        counts, rate = (new, new_rate) if draw() < 1 / 3 else (old, old_rate)
        counts.requests, counts.errors = counts.requests + 1, counts.errors + (draw() < rate)
        if number % 15 == 0:
            verdict, _ = analysis.judge({"app": new}, {"app": old}, analysis.since({"app": old}, before), Checks())
            if verdict != UNSURE:
                return verdict, new.errors
    return UNSURE, new.errors


@pytest.mark.parametrize(
    ("new", "old", "verdict"),
    [(0, 0, "passed"), (0.02, 0.02, "passed"), (0, 0.3, "passed"), (0.1, 0, "failed"), (0.2, 0.02, "failed")],
)
def test_every_one_of_many_canaries_gets_the_right_verdict(new, old, verdict):
    assert {play(seed, new, old)[0] for seed in range(100)} == {verdict}


def test_a_release_that_fails_every_request_is_known_by_its_first_few():
    assert max(play(seed, 1, 0)[1] for seed in range(100)) <= 12


def verdict(new, old, meanwhile=None, last_look=False, **limits):
    new, old = ({app: Counts(**counts) for app, counts in side.items()} for side in (new, old))
    meanwhile = {app: Counts(**counts) for app, counts in (meanwhile or {}).items()}
    return analysis.judge(new, old, meanwhile, Checks(**limits), last_look=last_look)


def test_a_small_application_that_breaks_is_not_hidden_by_a_large_one():
    new = {"chat": {"requests": 5000}, "embed": {"requests": 43, "errors": 41}}
    old = {"chat": {"requests": 9000}, "embed": {"requests": 88}}
    assert verdict(new, old) == ("failed", "in embed, new: 41 of 43 failed; old: 0 of 88")


def test_a_route_that_has_gone_fails_though_404s_that_both_give_do_not():
    old = {"chat": {"requests": 400}, "": {"requests": 400, "rejected": 400}}
    assert verdict(old, old).verdict == "passed"
    assert verdict({"": {"requests": 60, "rejected": 60}}, old) == (
        "failed",
        "new: 60 of 60 got a 4xx; old: 400 of 800",
    )


def test_an_outage_that_both_versions_share_is_not_the_releases_fault():
    new, old = {"app": {"requests": 50, "errors": 40}}, {"app": {"requests": 10_000, "errors": 80}}
    assert verdict(new, old, {"app": {"requests": 100, "errors": 80}}).verdict == UNSURE
    assert verdict(new, old, {"app": {"requests": 100, "errors": 1}}).verdict == "failed"


def test_a_quiet_service_fails_at_the_last_look_only_if_its_few_requests_did():
    old = {"app": {"requests": 4}}
    assert verdict({"app": {"requests": 2, "errors": 2}}, old).verdict == UNSURE
    assert verdict({"app": {"requests": 2, "errors": 2}}, old, last_look=True).verdict == "failed"
    assert verdict({"app": {"requests": 2}}, old, last_look=True).verdict == UNSURE


def test_thresholds_tighten_the_test():
    flaky = {"app": {"requests": 2000, "errors": 60, "latencies": {20: 1940}}}
    slow = {"app": {"requests": 200, "latencies": {30: 200}}}
    assert verdict(flaky, flaky).verdict == verdict(slow, flaky).verdict == "passed"
    assert "--max-error-rate is 1%" in verdict(flaky, flaky, max_error_rate="1%").reason
    assert verdict(slow, flaky, max_latency="2x") == (
        "failed",
        "new: a p95 of 197 ms; old: 35 ms, and --max-latency is 2x",
    )
    assert [verdict(slow, flaky, max_latency=limit).verdict for limit in ("150ms", "0.3s")] == ["failed", "passed"]


def test_the_tests_agree_with_values_worked_out_by_hand():
    assert statistics.as_uneven(3, 4, 1, 4) == pytest.approx(17 / 70)  # Fisher's tea tasting
    assert statistics.as_many(9, 10, 0.5) == pytest.approx(11 / 1024)


@pytest.mark.parametrize(
    ("percent", "new", "old", "pods"),
    [
        (0, 9, 9, (1, 9)),
        (10, 2, 2, (1, 2)),
        (25, 9, 9, (3, 9)),
        (50, 9, 9, (9, 9)),
        (75, 9, 9, (9, 3)),
        (100, 2, 2, (2, 1)),
    ],
)
def test_a_share_is_met_as_nearly_as_the_pods_allow(percent, new, old, pods):
    assert pods_for_share(percent, new, old) == pods


def test_options_are_read_as_people_type_them():
    typed = {"steps": "10%, 50", "step_time": "5 min", "max_error_rate": "0.5 %", "max_latency": "1.5S"}
    request = Rollout.parse({"target": "rayservice/a", **typed})
    assert (request.steps, request.step_time, request.max_error_rate, request.max_latency) == (
        (10, 50),
        300,
        0.005,
        "1500ms",
    )
    assert Rollout.parse(request.json_value()) == request


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"steps": "50,10"}, "rising percentages"),
        ({"steps": "0.1"}, "rising percentages"),
        ({"max_error_rate": "5"}, "such as 2% or 0.02"),
        ({"max_latency": "250"}, "such as 250ms"),
        ({"probe_status": 204}, "--probe-status needs --probe"),
        ({"canary": False, "steps": "10"}, "cannot go with --steps"),
    ],
)
def test_options_that_are_ambiguous_or_would_be_ignored_are_refused(options, why):
    with pytest.raises(Refused, match=why):
        Rollout.parse({"target": "rayservice/a", **options}).check_consistent()


def test_latency_is_compared_with_the_old_version_in_the_same_time():
    def timed(number, bucket):
        return {"app": Counts(requests=number, latencies={bucket: number})}

    slowed_by_the_new_clusters_start, at_20_ms, at_100_ms = timed(1000, 26), timed(120, 17), timed(120, 26)
    limits = Checks(max_latency="2x")
    assert analysis.judge(at_100_ms, slowed_by_the_new_clusters_start, at_20_ms, limits).verdict == "failed"
    assert analysis.judge(at_20_ms, slowed_by_the_new_clusters_start, at_20_ms, limits).verdict == "passed"


@pytest.mark.parametrize(("times", "expected"), [(1, "not enough traffic to tell"), (10, "passed")])
def test_a_stall_of_the_old_version_does_not_pass_a_slower_one_on_few_requests(times, expected):
    old = {"app": Counts(requests=200 * times, latencies={26: 185 * times, 33: 15 * times})}
    new = {"app": Counts(requests=120 * times, latencies={35: 120 * times})}
    assert analysis.judge(new, old, old, Checks(max_latency="2x")).verdict == expected

"""The queue, the clock and the pace of checks, none of which needs a server."""

from datetime import timedelta
from email.utils import format_datetime

import pytest

from changeover.activities.retire import go_back
from changeover.api.requests import Checks
from changeover.execution.context import Context
from changeover.kube.clock import ServerClock
from changeover.lock import queue
from changeover.lock.cleanups import DeletePods, GoBack
from changeover.lock.held import Lock
from changeover.lock.record import EXPIRY, Claim, LockRecord, Operation
from changeover.objects import now
from changeover.records import ObjectRef, Roll, Stop
from changeover.serving.revert import is_ours_to_delete
from changeover.workflows.steps import check_interval

NOW = now()


def joined(*claims):
    record = LockRecord(version=2, target="rayjob/a", owner={})
    for name, temporal, started in claims:
        at = NOW + timedelta(seconds=started)
        queue.join(record, Claim(id=name, workflow_id=name, run_id=name, started=at, temporal=temporal), NOW)
    return record


def test_an_earlier_request_goes_first_only_if_the_same_clock_says_so():
    assert [claim.id for claim in joined(("b", "x", 5), ("a", "x", 0)).queue] == ["a", "b"]
    assert [claim.id for claim in joined(("b", "x", 5), ("a", "y", -120)).queue] == ["b", "a"]


def test_a_claim_lasts_for_as_long_as_its_workflow_sleeps():
    record = joined(("asleep", "x", 0), ("next", "x", 1))
    asleep, behind = record.queue
    later = NOW + 2 * EXPIRY
    assert queue.ahead_of(record, behind, later) is None

    queue.join(record, asleep.model_copy(update={"idle_seconds": 2 * EXPIRY.seconds}), NOW)

    assert queue.ahead_of(record, behind, later) == "asleep"


@pytest.mark.parametrize("skew", [-120, 0, 120])
def test_the_clock_is_the_api_servers(skew):
    clock, server = ServerClock(), now() + timedelta(seconds=skew)
    clock.adjust(format_datetime(server, usegmt=True), seconds_since_request=0)
    assert abs(clock.now() - server) < timedelta(seconds=5)


def checks_in(seconds):
    waited = checks = 0
    while waited < seconds:
        waited, checks = waited + check_interval(waited), checks + 1
    return checks


def test_a_long_wait_costs_few_actions_and_fits_in_a_history():
    assert 2 * (checks_in(2 * 3600) - checks_in(3600)) < 100  # a timer and an activity each
    assert 11 * checks_in(30 * 86400) < 51_200  # Temporal's limit on events


def test_the_cluster_that_a_revert_causes_is_ours_to_delete_though_our_clock_is_a_second_fast():
    def made(at):
        return {"kind": "RayCluster", "metadata": {"name": "third", "uid": "3", "creationTimestamp": at}}

    roll = {"effect": "new cluster", "old": {"kind": "RayCluster", "name": "old", "uid": "1"}, "checks": {}}
    back = GoBack(roll=roll, reverted_at="2027-01-01T00:01:01.5Z")
    assert is_ours_to_delete(back, made("2027-01-01T00:01:00Z"))
    assert not is_ours_to_delete(back, made("2027-01-01T00:00:30Z"))


async def test_going_back_does_not_begin_again_once_only_the_deletion_is_owed():
    claim = Claim(id="a", workflow_id="a", run_id="a", started=NOW)
    op = Operation(claim=claim, action="rollout", target="rayservice/echo", namespace="default")
    lock, deletion = Lock(None, op), DeletePods(stop=Stop())
    lock.holder.cleanups = [deletion]
    roll = Roll(effect="new cluster", old=ObjectRef(kind="RayCluster", name="old", uid="1"), checks=Checks())

    await go_back.function(Context(None, op, lock, print), GoBack(roll=roll))

    assert lock.holder.cleanups == [deletion]

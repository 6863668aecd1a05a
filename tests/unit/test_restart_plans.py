"""What a restart does with a failure, and with the indexes that have finished."""

import pytest

from changeover import Refused, Restart, Suspend, names
from changeover.kinds import Snapshot, indexes, kind_of, kueue
from changeover.plans.resume import plan_restart
from changeover.plans.suspend import plan_suspend
from tests.unit.test_plans import SAMPLES, job, stored

FAILED = {"conditions": [{"type": "Failed", "status": "True", "lastTransitionTime": "2026-01-01T00:00:00Z"}]}


def child(name, end=None, done=None, replicated="node"):
    status = {"conditions": [{"type": end, "status": "True"}] if end else []}
    status |= {"succeeded": 1, "completedIndexes": done} if done else {}
    metadata = {"name": name, "uid": name, "labels": {indexes.REPLICATED_JOB: replicated}}
    spec = {"completionMode": "Indexed", "parallelism": 2, "completions": 2}
    return {"kind": "Job", "metadata": metadata, "spec": spec, "status": status}


def jobset(*jobs, status=FAILED, choice="", **metadata):
    made = stored(SAMPLES.jobset(), status, annotations={names.FINISHED_INDEXES: choice}, **metadata)
    made["spec"]["replicatedJobs"][0]["dependsOn"] = [{"name": "download", "status": "Complete"}]
    return Snapshot(made, list(jobs))


def trainjob(*parts, status=FAILED, queue=None):
    return Snapshot(stored(SAMPLES.trainjob(queue=queue), status), [*parts, stored(SAMPLES.runtime())])


def restart(s, **options):
    return plan_restart(s, Restart(target=f"{s.target['kind']}/any", **options))


@pytest.mark.parametrize(
    ("s", "options", "why"),
    [
        (job("Failed", clusterSelector={"a": "b"}), {}, "shared cluster"),
        (job("Failed"), {"adopt_runtime": True}, "is for TrainJobs"),
        (job("Failed", managedBy="kueue.x-k8s.io/multikueue"), {}, "MultiKueue"),
        (jobset(labels={"kueue.x-k8s.io/prebuilt-workload-name": "w"}), {}, "prebuilt Workload"),
        (jobset(managedFields=[{"manager": "kueue", "fieldsV1": {"f:spec": {}}}]), {}, kueue.QUEUE),
        (jobset(child("a", "Complete", "0,1"), child("b", "Failed")), {}, "indexes 0,1 of job/a finished"),
        (jobset(child("a", "Failed", "0"), choice="kepe"), {}, "=rerun .* or =keep"),
        (trainjob(queue="team"), {}, "its JobSet is gone.*create it again"),
        (trainjob(jobset().target, status={}), {}, "once Trainer has caught up"),
        (trainjob(jobset().target, queue="team"), {"adopt_runtime": True}, "restart it first, and then adopt"),
    ],
)
def test_a_failed_job_that_cannot_be_restarted_safely_is_refused(s, options, why):
    with pytest.raises(Refused, match=why):
        restart(s, **options)


@pytest.mark.parametrize(("choice", "replaced"), [("keep", ["failed"]), ("rerun", ["done", "failed"])])
def test_a_completed_job_is_replaced_only_by_choice_and_an_initializer_never(choice, replaced):
    jobs = child("first", "Complete", "0,1", "download"), child("done", "Complete", "0,1"), child("failed", "Failed")
    plan = restart(jobset(*jobs, choice=choice))
    assert [pin.name for pin in plan.start.revive.remove] == replaced
    assert "job/done" in plan.notes[0] and "job/first" not in str(plan.notes)


def test_a_failed_job_of_ranks_runs_whole_again_and_says_so():
    assert (
        "index 0 of job/a finished, and will run again with the others"
        in restart(jobset(child("a", "Failed", "0"))).notes
    )


def test_a_mistyped_choice_does_not_stand_in_the_way_of_a_suspend():
    plan = plan_suspend(jobset(child("a", done="0"), status={}, choice="kepe"), Suspend(target="jobset/any"))
    assert plan.stop and "index 0 of job/a" in plan.notes[0]


def test_an_interactive_job_forgets_the_ray_job_that_failed():
    s = job("Failed", submissionMode="InteractiveMode", jobId="old")
    assert restart(s).start.revive.spec_patch(s.target).body == {"spec": {"jobId": None}}


def test_a_trainjob_that_trainer_leaves_failed_is_cleared_once_its_jobset_is():
    kind = kind_of("trainjob")
    assert kind.push_revive(trainjob(jobset().target)) is None
    assert kind.push_revive(trainjob(jobset(status={}).target)).body == {"status": {"conditions": None}}

"""What a plan says of a job's work, and how its end is judged."""

from datetime import UTC, datetime, timedelta

import pytest

from changeover import Refused, Suspend
from changeover.api.results import Result, Saved, Stopped
from changeover.kube import pod_logs
from changeover.plans import containers, endings
from changeover.plans.suspend import with_annotations
from changeover.plans.work import Storage, Work, cannot_come_in, describe, warnings, why_unresumable
from changeover.records import Saving
from changeover.redaction import redact

MOUNTS = [{"name": volume, "mountPath": f"/{volume}/"} for volume in ("scratch", "generic", "data")]
HEAD = {
    "metadata": {"name": "head"},
    "spec": {
        "containers": [{"name": "mesh"}, {"env": [{"name": "KUBERAY_GEN_RAY_START_CMD"}], "volumeMounts": MOUNTS}],
        "volumes": [{"name": "scratch", "emptyDir": {}}, {"name": "generic", "ephemeral": {}}, {"name": "data"}],
    },
}


@pytest.mark.parametrize(
    ("name", "mount", "why"),
    [
        ("ray_train_run-2027", None, "no RunConfig"),
        ("run", "/", "goes with the pod"),
        ("run", "/scratch", "goes with the pod"),
        ("run", "/generic", "goes with the pod"),
        ("run", "/data", None),
        ("run", None, None),
    ],
)
def test_whether_a_run_could_resume(name, mount, why):
    found = why_unresumable(Work(storage=[Storage(name=name, path="/x", mount=mount, host="head")]), [HEAD])
    assert found is None if why is None else why in found


@pytest.mark.parametrize(
    ("work", "hopeless"),
    [
        (Work(age=10, times=[0, 0.1, 3600]), True),
        (Work(age=3400, times=[0, 0.1, 3600]), False),
        (Work(age=10), False),
        (Work(age=10, times=[0, 0.1, 3600], undecided=True), False),
        (Work(age=10, times=[0, 0.1, 3600], ready=True), False),
    ],
)
def test_when_a_rhythm_shows_that_no_checkpoint_comes_in_five_minutes(work, hopeless):
    assert cannot_come_in(work, 300) == hopeless


def test_the_plan_names_the_kind_the_signal_the_time_and_the_age():
    work = Work(signal="SIGUSR1", launcher="torchrun", trainers=2, periodic=True, age=12, times=[0, 600], handled=False)
    assert describe(work, 300) == (
        "a script under torchrun; gets SIGUSR1 in 2 trainers, and has 5 min to save; "
        "its last checkpoint is 12 s old, and one comes every 10 min"
    )
    assert "no handler for SIGUSR1" in warnings(work, Saving())[0]
    assert "RAY_JOB_STOP_SIGNAL" in warnings(Work(signal="SIGINT", blocked=True), Saving())[0]


def pod(*command, grace=120, env=(), **more):
    variables = [{"name": key, "value": value} for key, value in dict(env).items()]
    container = {"name": "node", "command": list(command), "env": variables, **more}
    return {"spec": {"terminationGracePeriodSeconds": grace, "containers": [{"name": "sidecar"}, container]}}


@pytest.mark.parametrize(
    ("made", "seconds", "warns"),
    [
        (pod("python", "train.py"), 120, None),
        (pod("torchrun", "train.py"), 30, "TORCH_ELASTIC_SHUTDOWN_TIMEOUT=120"),
        (pod("torchrun", "train.py", grace=30), 30, None),
        (pod("torchrun", "--shutdown-timeout", "600", "train.py"), 120, None),
        (pod("torchrun", "train.py", env={"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "120"}), 120, None),
        (pod("sh", "-c", "python train.py; echo done"), 120, "put `exec` before it"),
        (pod("sh", "-c", "python train.py"), 120, "put `exec` before it"),
        (pod("bash", "-ec", "python train.py | tee log"), 120, "put `exec` before it"),
        (pod("bash", "-c", "pip install x\npython train.py \\\n --fast\n"), 120, None),
        (pod("/bin/sh", "-c", "cd /app && exec python train.py"), 120, None),
        (pod("bash", "-c", "trap 'kill $!' TERM; python train.py & wait"), 120, None),
        (pod("./run.sh"), 120, "unless the script starts it with `exec`"),
        (pod("python", lifecycle={"preStop": {"sleep": {"seconds": 100}}}), 20, "preStop hook leaves 20 s"),
    ],
)
def test_what_would_cut_a_pods_save_short(made, seconds, warns):
    found = containers.warnings([made], None)
    assert containers.seconds_to_save(made) == seconds
    assert found == [] if warns is None else warns in found[0]


def test_a_pod_cannot_be_given_another_signal():
    assert "kubelet's SIGTERM, not SIGUSR1" in containers.warnings([pod("python")], "SIGUSR1")[0]


SIGNALLED = "step 7\nW0104 17:00:00.000000 1 api.py:1034] Sending process 9 closing signal SIGTERM\n"
ITS_OWN_END = "Traceback (most recent call last):\n  File x\ntorch.api.SignalException: Process 1 got signal: 15\n"
RANK_FAILS = "[rank0]: Traceback (most recent call last):\n[rank0]: OSError: disk full\n"
KILLS = "W0104 17:00:30.000000 1 api.py:1053] Unable to shutdown process 9 via 15, forcefully exiting via 9\n"


@pytest.mark.parametrize(
    ("after", "outcome"),
    [("saved\n", "exited"), ("", "unknown"), (RANK_FAILS, "crashed"), (f"shard 29\n{KILLS}", "cut")],
)
def test_under_torchrun_only_the_log_is_evidence(after, outcome):
    ending = endings.of_launcher(1, SIGNALLED + after + ITS_OWN_END, out_of_time=False)
    assert ending.outcome == outcome
    assert outcome != "crashed" or ending.detail == "OSError: disk full"


@pytest.mark.parametrize(
    ("statuses", "output", "saw_save", "outcome"),
    [
        ([0, 0], "", False, "exited"),
        ([0, 1], "ValueError: x", False, "crashed"),
        ([-9], "", False, "crashed"),
        ([-15], "", False, "unhandled"),
        ([-6], "*** SIGTERM received at time=1799470241 on cpu 1 ***", False, "unhandled"),
        ([-6], "", False, "crashed"),
        ([-15], "", True, "exited"),
        ([143], "", False, "exited"),
        ([None], "", False, "unknown"),
        ([0], "[rank: 0] Received SIGTERM: 15", False, "unknown"),
        ([0], "[rank: 0] Received SIGTERM: 15\nAn error was raised, saved checkpoint to x", False, "exited"),
    ],
)
def test_how_a_ray_jobs_trainers_ended(statuses, output, saw_save, outcome):
    assert endings.of_trainers(statuses, 15, output, saw_save).outcome == outcome


@pytest.mark.parametrize(
    ("outcome", "loss", "age", "max_loss", "forced"),
    [
        ("exited", None, None, 0, False),
        ("crashed", None, None, 600, True),
        ("unknown", None, None, 0, True),
        ("crashed", None, None, "any", False),
        ("crashed", 1, 1, 0, False),
        ("unhandled", 1, None, 0, True),
        ("cut", 500, 500, 600, False),
        ("no answer", 700, 700, 600, True),
        ("stored", 700, 700, 0, True),
    ],
)
def test_which_ends_are_forced(outcome, loss, age, max_loss, forced):
    saved = Saved(job="j", outcome=outcome, seconds=0, loss=loss, checkpoint_age=age)
    assert endings.judge(saved, Saving(max_loss=max_loss)).forced == forced


def test_a_summary_names_losses_first_and_counts_the_rest():
    saved = [Saved(job=job, outcome="exited", seconds=1) for job in "abc"]
    saved.append(Saved(job="d", outcome="unhandled", seconds=0, forced=True))
    result = Result(operation="", target="", namespace="", started_at=0, stopped=Stopped(saved=saved))
    assert result.story().startswith("job d: did not handle the signal; job a") and "and 1 more" in result.story()


def annotated(**given):
    return {"metadata": {"annotations": {f"changeover.io/{k.replace('_', '-')}": v for k, v in given.items()}}}


def test_a_flag_wins_over_an_annotation_and_both_are_read_as_people_type_them():
    target = annotated(checkpoint_signal="usr1", max_loss=" Any", checkpoint_log="saved\n")
    options = with_annotations(target, Suspend(target="rayjob/a"))
    assert (options.checkpoint_signal, options.max_loss, options.checkpoint_log) == ("SIGUSR1", "any", "saved")
    options = with_annotations(target, Suspend(target="rayjob/a", max_loss="0s", checkpoint_signal="12"))
    assert (options.checkpoint_signal, options.max_loss) == ("SIGUSR2", 0)


@pytest.mark.parametrize(
    ("given", "why"),
    [
        ({"checkpoint_signal": "KILL"}, "checkpoint-signal: 'KILL' is not a signal"),
        ({"max_loss": "some"}, "max-loss: 'some' is neither 'any' nor a duration"),
        ({"checkpoint_log": "two\nlines"}, "checkpoint-log: give a part of one line"),
    ],
)
def test_a_bad_annotation_is_refused_by_name(given, why):
    with pytest.raises(Refused, match=why):
        with_annotations(annotated(**given), Suspend(target="rayjob/a"))


def test_an_errors_line_keeps_no_credentials_from_a_url():
    line = "OSError: PUT https://me:hunter2@example.com/ckpt?X-Amz-Signature=abc failed"
    assert redact(line) == "OSError: PUT https://***@example.com/ckpt?*** failed"


async def test_ranks_that_tell_of_a_checkpoint_seconds_apart_do_not_shorten_its_rhythm():
    began = datetime(2027, 1, 1, tzinfo=UTC)
    logged = {"prompt": [600, 1200], "late": [605, 1205], "quiet": []}

    class Logs:
        def now(self):
            return began + timedelta(seconds=1210)

        async def log(self, pod, **_):
            for seconds in logged[pod["metadata"]["name"]]:
                yield began + timedelta(seconds=seconds), "checkpoint saved"

    running = [{"metadata": {"name": name}, "spec": {"containers": [{"name": "node"}]}} for name in logged]
    work = await pod_logs.history(Logs(), running, Saving(log="saved"))

    assert (work.age, work.period) == (5, 600)

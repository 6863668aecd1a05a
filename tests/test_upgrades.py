"""What a released version left behind must keep working: its histories, and its records on objects.

Before a release that changes a workflow, add its histories with `pytest tests/test_upgrades.py --record-histories`.
Never change or remove one that a release has written.
"""

import gzip
import json
from importlib.metadata import version
from pathlib import Path

import pytest
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer

from changeover import Refused, names
from changeover.api.results import Result
from changeover.execution.activity import ACTIVITIES
from changeover.lock import lease
from changeover.lock.record import LockRecord
from changeover.objects import walk as objects_in
from changeover.records import SuspendRecord
from changeover.worker.input_check import InputCheck
from changeover.worker.plugin import WORKFLOWS, with_shared_modules
from changeover.worker.upgrade import OLD_OPERATION, OLD_RECOVERY
from tests.faults.paths import PATHS, walk
from tests.harness import eventually

FOLDER = Path(__file__).with_name("histories")
INPUTS = {activity.name: activity.input_type for activity in ACTIVITIES}
RECORDED = sorted(FOLDER.glob("*/*.json.gz"))


def load(path):
    return json.loads(gzip.decompress(path.read_bytes()))


@pytest.mark.recording
@pytest.mark.parametrize("path", PATHS)
async def test_record(env, path):
    complete = env.client.complete
    env.client.complete = lambda request: complete(request).model_copy(update={"by": "tests"})
    await walk(env, path)

    async def closed():
        runs = [run async for run in env.client.temporal.list_workflows(f"TaskQueue = '{env.ns}'")]
        return runs if all(run.close_time for run in runs) else None

    handles = [env.client.temporal.get_workflow_handle(run.id, run_id=run.run_id) for run in await eventually(closed)]
    histories = {handle.id: (await handle.fetch_history()).to_json_dict() for handle in handles}
    for node in (node for node in objects_in(histories) if isinstance(node, dict)):
        node.update({key: "" for key in ("identity", "stackTrace") if key in node})  # they describe the machine
    objects = [obj for kind in ("Lease", "RayJob", "TrainJob") for obj in await env.all(kind)]
    records = [obj["metadata"].get("annotations", {}) for obj in objects]
    file = FOLDER / version("changeover") / f"{path.replace(' ', '-')}.json.gz"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(gzip.compress(json.dumps({"histories": histories, "records": records}).encode(), mtime=0))
    assert histories


def test_every_path_has_been_recorded():
    assert {path.replace(" ", "-") for path in PATHS} <= {
        file.name.removesuffix(".json.gz") for file in RECORDED if file.parent.name != "0.1.0"
    }


@pytest.mark.parametrize("file", RECORDED, ids=lambda file: f"{file.parent.name}/{file.name}")
async def test_a_released_history_replays_and_its_records_load_whole(file):
    recorded, replayer = (
        load(file),
        Replayer(workflows=WORKFLOWS, interceptors=[InputCheck()], workflow_runner=with_shared_modules(None)),
    )
    for name, events in recorded["histories"].items():
        history = WorkflowHistory.from_json(name, events)
        steps = list(scheduled(history))
        if steps and steps[0][0] in (OLD_OPERATION, OLD_RECOVERY):
            continue  # it is taken over from its lock instead
        await replayer.replay_workflow(history)
        # An activity that the previous worker scheduled is run by the new one, with this input.
        for activity, (_, order) in (step for step in steps if len(step[1]) == 2):
            assert INPUTS[activity].model_validate(order).json_value() == order
    for annotations in recorded["records"]:
        obj = {"metadata": {"annotations": annotations}}
        if names.LOCK_RECORD in annotations:
            assert json.loads(lease.record_on(obj).text()) == json.loads(annotations[names.LOCK_RECORD]) | {
                "version": 2
            }
        if record := SuspendRecord.on(obj):
            assert json.loads(record.text()) == json.loads(annotations[names.SUSPENDED])


def scheduled(history):
    for attributes in (event.activity_task_scheduled_event_attributes for event in history.events):
        if name := attributes.activity_type.name:
            yield name, [json.loads(payload.data) for payload in attributes.input.payloads]


def first_release_locks(file):
    """For each step of a recorded operation, the lock as that release would have left it, migrated."""
    for name, events in load(file)["histories"].items():
        for step, (op, *_) in scheduled(WorkflowHistory.from_json(name, events)):
            if op.get("phase"):
                old = {"version": 1, "target": op["result"]["target"], "owner": {}, "holder": op}
                text = json.dumps(old, separators=(",", ":"))
                yield (
                    step.removeprefix("changeover."),
                    op,
                    lease.record_on({"metadata": {"annotations": {names.LOCK_RECORD: text}}}),
                )


@pytest.mark.parametrize("file", sorted(FOLDER.glob("0.1.0/*")), ids=lambda file: file.name)
def test_every_step_of_the_first_release_migrates(file):
    locks = list(first_release_locks(file))
    assert locks
    for _, op, record in locks:
        assert record.holder.claim.id == op["id"] and record.holder.result == Result.model_validate(op["result"])
        assert LockRecord.model_validate_json(record.text()) == record


@pytest.mark.parametrize(
    ("path", "step", "phase", "owed"),
    [
        ("suspend-rayjob", "commit", "preparing", ["stand down"]),
        ("suspend-rayjob", "checkpoint", "committed", ["request suspension", "save work", "delete pods"]),
        ("restart-jobset", "start", "committed", ["delete pods", "await last run", "unsuspend"]),
        ("restart-jobset", "await_running", "committed", ["unsuspend"]),
        ("adopt", "start", "committed", ["adopt runtime", "unsuspend"]),
        ("guard-rayjob", "commit", "committed", ["request suspension", "save work", "delete pods"]),
        ("rollout", "change", "preparing", []),
        ("rollout", "drain", "preparing", ["go back"]),
        ("rollout", "tear_down", "committed", ["delete pods", "keep old spec"]),
        ("abort-after-the-switch", "drain", "undoing", ["go back"]),
        ("abort-after-the-switch", "tear_down", "undoing", ["delete pods"]),
    ],
)
def test_an_operation_of_the_first_release_owes_what_it_had_yet_to_do(path, step, phase, owed):
    *_, holder = (r.holder for at, _, r in first_release_locks(FOLDER / f"0.1.0/{path}.json.gz") if at == step)
    assert (holder.phase, [cleanup.kind for cleanup in holder.cleanups]) == (phase, owed)


def test_a_record_from_a_newer_release_is_refused_not_misread():
    with pytest.raises(Refused, match="from a newer release"):
        SuspendRecord.on({"metadata": {"name": "x", "annotations": {names.SUSPENDED: '{"version": 2}'}}})

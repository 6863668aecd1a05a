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
from changeover.execution.activity import STEPS
from changeover.objects import walk as objects_in
from changeover.records import LockRecord, Operation, SuspendRecord
from changeover.worker.plugin import WORKFLOWS
from tests.faults.paths import PATHS, walk
from tests.harness import eventually

FOLDER = Path(__file__).with_name("histories")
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
    assert {path.replace(" ", "-") for path in PATHS} <= {file.name.removesuffix(".json.gz") for file in RECORDED}


@pytest.mark.parametrize("file", RECORDED, ids=lambda file: f"{file.parent.name}/{file.name}")
async def test_a_released_history_replays_and_its_records_load_whole(file):
    recorded, replayer = load(file), Replayer(workflows=WORKFLOWS)
    for name, events in recorded["histories"].items():
        history = WorkflowHistory.from_json(name, events)
        await replayer.replay_workflow(history)
        # A step that the previous worker scheduled is run by the new one, with this input.
        for scheduled in (event.activity_task_scheduled_event_attributes for event in history.events):
            for value in (json.loads(payload.data) for payload in scheduled.input.payloads):
                if "ticket" in value:
                    assert scheduled.activity_type.name in {step.name for step in STEPS}
                    assert Operation.model_validate(value).model_dump(mode="json", exclude_defaults=True) == value
    for annotations in recorded["records"]:
        for key, model in ((names.LOCK_RECORD, LockRecord), (names.SUSPENDED, SuspendRecord)):
            if record := model.read({"metadata": {"annotations": annotations}}, key):
                assert json.loads(record.text()) == json.loads(annotations[key])


def test_a_record_from_a_newer_release_is_refused_not_misread():
    with pytest.raises(Refused, match="from a newer release"):
        SuspendRecord.on({"metadata": {"name": "x", "annotations": {names.SUSPENDED: '{"version": 2}'}}})

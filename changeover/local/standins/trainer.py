"""Trainer 2.2: it renders each JobSet from the runtime as it is now."""

import copy
from typing import Any

from changeover.kube.client import ApiError
from changeover.local.standins.fields import suspended
from changeover.local.standins.world import World, new_condition
from changeover.objects import Obj, age, condition, deleting, dig, is_true, label, name, now

_STEP = "trainer.kubeflow.org/trainjob-ancestor-step"
# The lists whose items a strategic merge patch pairs up, and by which field. It replaces any other list.
_MERGE_KEYS = {"volumeMounts": "mountPath"} | dict.fromkeys(
    ("containers", "initContainers", "env", "volumes", "imagePullSecrets", "schedulingGates"), "name"
)


async def reconcile(world: World, trainjob: Obj) -> float | None:
    """Writes to an existing JobSet only while one of the two is suspended. Its webhook may refuse that."""
    if deleting(trainjob) or condition(trainjob, "Failed").get("reason") == "DeadlineExceeded":
        return None
    if not (spec := render(world, trainjob)):
        return 0.1  # each kind has its own watch, so the runtime may only be late
    if not (live := world.get("JobSet", trainjob, name(trainjob))):
        await world.create(trainjob, "JobSet", name(trainjob), {"spec": spec})
    elif suspended(trainjob) or suspended(live):
        try:
            await world.put(live, "spec", **spec)
        except ApiError as error:
            if error.status == 422:
                await world.warn(trainjob, "TrainJobResourcesCreationFailed", str(error))
            raise
    return None


def render(world: World, trainjob: Obj) -> Obj | None:
    """The JobSet's spec, or None if there is no such runtime."""
    reference = trainjob["spec"]["runtimeRef"]
    near = trainjob if reference["kind"] == "TrainingRuntime" else None
    if not (runtime := world.get(reference["kind"], near, reference["name"])):
        return None
    spec: Obj = copy.deepcopy(runtime["spec"]["template"]["spec"])
    for job in spec["replicatedJobs"]:
        for entry in trainjob["spec"].get("runtimePatches", []):
            for patch in dig(entry, "trainingRuntimeSpec", "template", "spec", "replicatedJobs", default=[]):
                if patch["name"] == job["name"]:
                    job["template"] = _merged(job["template"], patch.get("template", {}))
        step = label(job["template"], _STEP)
        if step == "trainer":
            _configure_trainer(job, trainjob["spec"].get("trainer", {}), runtime)
        elif step in ("dataset-initializer", "model-initializer"):
            source = dig(trainjob, "spec", "initializer", step.removesuffix("-initializer"), default={})
            _configure_initializer(job, step, source)
    return spec | {"suspend": suspended(trainjob)}


def _configure_trainer(job: Obj, trainer: Obj, runtime: Obj) -> None:
    nodes = trainer.get("numNodes", dig(runtime, "spec", "mlPolicy", "numNodes", default=1))
    job["replicas"] = 1
    job["template"]["spec"] |= {"parallelism": nodes, "completions": nodes}
    settings: Obj = {field: trainer[field] for field in ("image", "command", "args", "env") if field in trainer}
    if resources := trainer.get("resourcesPerNode"):
        settings["resources"] = resources
    _configure_container(job, "node", settings)


def _configure_initializer(job: Obj, step: str, source: Obj) -> None:
    job["replicas"] = 1
    env = [{"name": "STORAGE_URI", "value": source["storageUri"]}] if "storageUri" in source else []
    if env := env + source.get("env", []):
        _configure_container(job, step, {"env": env})


def _configure_container(job: Obj, container_name: str, settings: Obj) -> None:
    for container in job["template"]["spec"]["template"]["spec"]["containers"]:
        if container["name"] == container_name:
            container.update(_merged(container, settings))


def _merged(base: Any, patch: Any, field: str = "") -> Any:
    """A strategic merge patch, without its directives."""
    if isinstance(base, dict) and isinstance(patch, dict):
        return base | {key: _merged(base.get(key), value, key) for key, value in patch.items()}
    if isinstance(base, list) and (key := _MERGE_KEYS.get(field)):
        items = {item[key]: item for item in base}
        for item in patch:
            items[item[key]] = _merged(items.get(item[key]), item)
        return list(items.values())
    return copy.deepcopy(patch)


async def update_status(world: World, trainjob: Obj) -> float | None:
    """Copies the JobSet's end, and takes a failure back when the JobSet does. Only a missed deadline is final."""
    live, failed = world.get("JobSet", trainjob, name(trainjob)), condition(trainjob, "Failed")
    suspension = condition(trainjob, "Suspended")
    if suspended(trainjob) != is_true(trainjob, "Suspended"):
        suspension = new_condition("Suspended", "Suspended" if suspended(trainjob) else "Resumed", suspended(trainjob))
    if failed.get("reason") != "DeadlineExceeded":
        failed = condition(live or {}, "Failed")
    completed = condition(live or {}, "Completed")
    left = None
    if (limit := trainjob["spec"].get("activeDeadlineSeconds")) and not (suspended(trainjob) or failed or completed):
        left = limit - age(suspension.get("lastTransitionTime", trainjob["metadata"]["creationTimestamp"]), now())
    overdue = left is not None and left <= 0
    failed = new_condition("Failed", "DeadlineExceeded") if overdue else failed
    state = [c for c in (suspension, failed, completed and completed | {"type": "Complete"}) if c]
    await world.put(trainjob, "status", conditions=state or None)
    await world.delete(live if overdue else None)
    return None if overdue else left

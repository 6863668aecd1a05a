"""A TrainJob's JobSet, compared with its runtime and with the patches laid over it."""

import copy
from collections.abc import Iterator

import yaml

from changeover.kinds import jobset, pods
from changeover.kinds.base import Snapshot
from changeover.objects import Obj, dig, label

# A replicated job's step: the container that the TrainJob configures, and where in the TrainJob's spec.
_STEPS: dict[str, tuple[str, tuple[str, ...]]] = {
    "trainer": ("node", ("trainer",)),
    "dataset-initializer": ("dataset-initializer", ("initializer", "dataset")),
    "model-initializer": ("model-initializer", ("initializer", "model")),
}
_PLACEMENT = ("nodeSelector", "tolerations", "schedulingGates")
# Trainer's Flux policy adds this container, and hands the trainer's command to this script as one argument.
_FLUX_INSTALLER = "node/flux-installer"
_FLUX_SCRIPT = ["/bin/bash", "/etc/flux-config/entrypoint.sh"]


def live_runtime(s: Snapshot) -> Obj | None:
    return s.one("TrainingRuntime") or s.one("ClusterTrainingRuntime")


def rendered_from(s: Snapshot) -> Obj | None:
    """What Trainer reads: from 2.3 on, a snapshot of the runtime."""
    snapshot = dig(s.one("ConfigMap"), "data", "runtime")
    return yaml.safe_load(snapshot) if snapshot else live_runtime(s)


def expected(trainjob: Obj, runtime: Obj) -> Obj:
    """The runtime's JobSet spec, with the TrainJob's own settings for its containers."""
    spec: Obj = copy.deepcopy(dig(runtime, "spec", "template", "spec", default={}))
    for job in spec.get("replicatedJobs", []):
        step = label(job["template"], "trainer.kubeflow.org/trainjob-ancestor-step")
        container_name, path = _STEPS.get(step, ("", ()))
        settings = dig(trainjob["spec"], *path, default={})
        for container in dig(job, "template", "spec", "template", "spec", "containers", default=[]):
            if container["name"] == container_name:
                container |= {key: settings[key] for key in ("image", "command", "args") if key in settings}
                uri = [{"name": "STORAGE_URI", "value": settings["storageUri"]}] if "storageUri" in settings else []
                _add_env(container, {"env": uri + settings.get("env", [])})
    for job_name, _, patch in _patches(trainjob):
        own = {c["name"]: c for c in pods.containers(dig(jobset.templates(spec), job_name, "spec", default={}))}
        for container in pods.containers(patch.get("spec", {})):
            _add_env(own.get(container["name"], {}), container)
    return spec


def _add_env(container: Obj, source: Obj) -> None:
    container["env"] = [*container.get("env", []), *source.get("env", [])]


def image_changes(old: dict[str, str], new: dict[str, str]) -> list[tuple[str, str, str]]:
    keys = sorted(key for key in old.keys() | new.keys() if old.get(key) != new.get(key))
    return [(key, old.get(key, "nothing"), new.get(key, "nothing")) for key in keys]


def drift(s: Snapshot, runtime: Obj | None) -> list[str]:
    """How the JobSet differs from the runtime. Only images are quoted: other values may be secret."""
    live = s.one("JobSet")
    if not live or not runtime:
        return []
    wanted, images = expected(s.target, runtime), jobset.images(live["spec"])
    if dig(runtime, "spec", "mlPolicy", "flux") is not None:
        images.pop(_FLUX_INSTALLER, None)  # Trainer chooses its image, unless a variable does, and those are compared
        _wrap_for_flux(s.target, _trainer_container(wanted), _trainer_container(live["spec"]))
    changes = image_changes(images, jobset.images(wanted))
    found = [f"{key}: running {old}, the runtime now says {new}" for key, old, new in changes]
    for job, template in jobset.templates(wanted).items():
        running = dig(jobset.templates(live["spec"]), job, "spec", default={})
        have = {container["name"]: container for container in pods.containers(running)}
        for container in pods.containers(template.get("spec", {})):
            if container["name"] in have and (fields := _differences(have[container["name"]], container)):
                found.append(f"{job}/{container['name']}: the runtime now has another {', '.join(fields)}")
        volumes = {volume["name"] for volume in running.get("volumes", [])}
        added = [v["name"] for v in dig(template, "spec", "volumes", default=[]) if v["name"] not in volumes]
        found += [f"{job}: the runtime now has volume {volume}" for volume in added]
    return found


def _trainer_container(jobset_spec: Obj) -> Obj:
    listed = dig(jobset.templates(jobset_spec), "node", "spec", "containers", default=[])
    return next((container for container in listed if container["name"] == "node"), {})


def _wrap_for_flux(trainjob: Obj, want: Obj, have: Obj) -> None:
    own = dig(trainjob, "spec", "trainer", default={})

    def wrapped(source: Obj) -> list[str]:
        return [*_FLUX_SCRIPT, " ".join([*source.get("command", []), *own.get("args", [])]).strip()]

    # Trainer 2.2 wraps only the TrainJob's own command, and drops the runtime's.
    want["command"] = wrapped(own) if have.get("command") == wrapped(own) else wrapped(want)
    if "args" in own:
        want.pop("args", None)


def _differences(have: Obj, want: Obj) -> list[str]:
    # Trainer's plugins add variables and append to commands, so only what the runtime gives is compared.
    have_env, want_env = ({e["name"]: e.get("value", "") for e in c.get("env", [])} for c in (have, want))
    fields = [f"env {key}" for key, value in want_env.items() if have_env.get(key) != value]
    return fields + [f for f in ("command", "args") if want.get(f) and have.get(f, [])[: len(want[f])] != want[f]]


def blocked(s: Snapshot) -> list[str]:
    """The drift that makes the JobSet's webhook refuse Trainer's writes."""
    return drift(s, rendered_from(s))


def _patches(trainjob: Obj) -> Iterator[tuple[str, str, Obj]]:
    """The TrainJob's patches to pod templates, in order: job, manager, template."""
    for patch in trainjob["spec"].get("runtimePatches", []):
        spec = dig(patch, "trainingRuntimeSpec", "template", "spec", default={})
        for job, template in jobset.templates(spec).items():
            yield job, patch["manager"], template


def place(trainjob: Obj, jobset_spec: Obj) -> None:
    """Lays the TrainJob's patches over the five fields that a suspended JobSet may change."""
    templates = jobset.templates(jobset_spec)
    for job, _, patch in _patches(trainjob):
        template = templates.get(job, {"spec": {}})
        for part, field in (("metadata", "labels"), ("metadata", "annotations"), ("spec", "nodeSelector")):
            if values := dig(patch, part, field):
                template.setdefault(part, {}).setdefault(field, {}).update(values)
        if tolerations := dig(patch, "spec", "tolerations"):
            template["spec"]["tolerations"] = tolerations
        gates = template["spec"].get("schedulingGates", [])
        if added := [gate for gate in dig(patch, "spec", "schedulingGates", default=[]) if gate not in gates]:
            template["spec"]["schedulingGates"] = gates + added


def placement_notes(s: Snapshot) -> list[str]:
    """What of the user's placement will not take effect as written."""
    live = jobset.templates(dig(s.one("JobSet"), "spec", default={}))
    base = jobset.templates(dig(rendered_from(s), "spec", "template", "spec", default={}))
    notes: list[str] = []
    chosen: dict[tuple[str, str], tuple[str, str]] = {}
    for job, manager, patch in _patches(s.target):
        for field, value in patch.get("spec", {}).items():
            if field not in _PLACEMENT and not _contains(dig(live, job, "spec", field), value):
                notes.append(f"{job}: {field} from {manager} cannot be carried, since the JobSet freezes it")
        for key, value in dig(patch, "spec", "nodeSelector", default={}).items():
            earlier, by = chosen.get((job, key), (value, manager))
            if earlier != value:
                notes.append(f"{job}: selectors conflict on {key}: {manager}'s {value} wins over {by}'s {earlier}")
            chosen[job, key] = (value, manager)
    for child in s.all("Job"):
        job = label(child, "jobset.sigs.k8s.io/replicatedjob-name")
        for key in dig(child, "spec", "template", "spec", "nodeSelector", default={}):
            if (job, key) not in chosen and dig(base, job, "spec", "nodeSelector", key) is None:
                notes.append(f"{job}: selector {key} is no longer asked for, but its Jobs keep it")
    return list(dict.fromkeys(notes))


def _contains(have: object, want: object) -> bool:
    if isinstance(want, dict):
        return all(_contains(dig(have, key), value) for key, value in want.items())
    if isinstance(want, list):
        return isinstance(have, list) and all(any(_contains(h, w) for h in have) for w in want)
    return have == want

"""Ray Serve's configuration and status, as a rollout needs them."""

import copy
import json
from contextlib import suppress

from changeover import manifests, names
from changeover.api.errors import Refused
from changeover.kinds import ray
from changeover.objects import Obj, dig

Key = tuple[str, str]
"""An application's name, and a deployment's."""
# An application that can never run. While it is listed KubeRay does not switch, and the others start as usual.
GATE = {"name": names.GATE, "import_path": "changeover_holds_the_switch:gate", "route_prefix": None}
_WITHHELD = f'["{names.GATE}", '
_NO_WORKERS = {"replicas": 0, "minReplicas": 0}


def config(spec: Obj) -> Obj:
    found = manifests.documents(spec.get("serveConfigV2", ""), "serveConfigV2")
    applications = dig(found, 0, "applications")
    if not applications or not isinstance(applications, list) or not all(isinstance(a, dict) for a in applications):
        raise Refused("serveConfigV2 lists no applications")
    return dict(found[0])


def gated(serve_config: Obj) -> Obj:
    return serve_config | {"applications": [*serve_config["applications"], GATE]}


def with_gate(spec: Obj) -> Obj:
    return spec | {"serveConfigV2": json.dumps(gated(config(spec)), indent=1, ensure_ascii=False)}


def withheld(before: Obj, after: Obj, *, without_workers: bool) -> Obj:
    """The new spec, with the old Serve config inside a list, where KubeRay cannot read it and so sends it nowhere.

    A cluster that is serving keeps its applications. A new one gets none, and KubeRay never switches to such a one.
    If that is to start with no workers, the list also keeps the counts, so that `without_gate` can put them back.
    """
    cluster, kept = after["rayClusterConfig"], [names.GATE, before.get("serveConfigV2", "")]
    if without_workers:
        kept.append(counts := ray.counts(cluster))
        cluster = ray.with_counts(cluster, dict.fromkeys(counts, _NO_WORKERS))
    return after | {"rayClusterConfig": cluster, "serveConfigV2": json.dumps(kept)}


def without_gate(spec: Obj) -> Obj:
    text = spec.get("serveConfigV2", "")
    if names.GATE not in text:
        return spec
    if text.startswith(_WITHHELD):
        with suppress(ValueError):
            _, text, *counts = json.loads(text)
            return (_with_workers_again(spec, counts[0]) if counts else spec) | {"serveConfigV2": text}
    found = config(spec)
    found["applications"] = [app for app in found["applications"] if app.get("name") != names.GATE]
    return spec | {"serveConfigV2": json.dumps(found, indent=1, ensure_ascii=False)}


def _with_workers_again(spec: Obj, counts: dict[str, Obj]) -> Obj:
    groups = ray.worker_groups(spec["rayClusterConfig"])
    untouched = {name: counts[name] for name in counts if name in groups and not ray.group_size(groups[name])}
    return spec | {"rayClusterConfig": ray.with_counts(spec["rayClusterConfig"], untouched)}


def applications(status: Obj) -> dict[str, Obj]:
    """The user's own applications."""
    return {name: app for name, app in status.get("applications", {}).items() if name != names.GATE}


def deployments(status: Obj) -> dict[Key, Obj]:
    return {(a, d): v for a, app in applications(status).items() for d, v in app["deployments"].items()}


def replicas(deployment: Obj) -> list[Obj]:
    return [replica for replica in deployment["replicas"] if replica["state"] == "RUNNING"]


def hosts(status: Obj) -> set[str]:
    """The addresses of the pods that host a replica."""
    return {replica["node_ip"] for deployment in deployments(status).values() for replica in replicas(deployment)}


def in_status(status: Obj, *states: str) -> list[str]:
    """The applications in any of these states, each with the last line of its message."""
    found = []
    for name, app in applications(status).items():
        if app["status"] in states:
            message = next((d["message"] for d in app["deployments"].values() if d["message"]), app["message"])
            found.append(f"application {name} is {app['status']}: {last_line(message)}".removesuffix(": "))
    return found


def not_running(serve_config: Obj, status: Obj) -> list[str]:
    """What keeps a cluster from running just the applications of this configuration."""
    wanted, found = {app.get("name", "default") for app in serve_config["applications"]}, status["applications"]
    return [
        *(f"application {name} is missing" for name in sorted(wanted - found.keys())),
        *(f"application {name} is still there" for name in sorted(found.keys() - wanted)),
        *in_status(status, "NOT_STARTED", "DEPLOYING", "DEPLOY_FAILED", "UNHEALTHY", "DELETING"),
    ]


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2].strip()


def autoscaled(status: Obj) -> dict[Key, Obj]:
    scaling = {key: d["deployment_config"].get("autoscaling_config") for key, d in deployments(status).items()}
    return {key: settings for key, settings in scaling.items() if settings}


def least(status: Obj, key: Key) -> int:
    return int(autoscaled(status)[key]["min_replicas"])


def replicas_in_use(status: Obj) -> dict[Key, int]:
    return {key: len(replicas(deployment)) for key, deployment in deployments(status).items()}


def warm_targets(in_use: dict[Key, int], status: Obj) -> dict[Key, int]:
    return {key: min(max(1, in_use.get(key, 0)), each["max_replicas"]) for key, each in autoscaled(status).items()}


def short_of_replicas(status: Obj, targets: dict[Key, int]) -> list[str]:
    have, wanted = replicas_in_use(status), _pinned(status) | targets
    return [f"warming {'/'.join(k)} up: {have[k]} of {n} replicas" for k, n in wanted.items() if have.get(k, n) < n]


def _pinned(status: Obj) -> dict[Key, int]:
    """The deployments that `warmed` has given a fixed size, which therefore no longer look autoscaled."""
    return {
        (app_name, override["name"]): override["num_replicas"]
        for app_name, app in applications(status).items()
        for override in dig(app, "deployed_app_config", "deployments", default=[])
        if override.get("autoscaling_config", {}) is None and isinstance(override.get("num_replicas"), int)
    }


def warmed(serve_config: Obj, status: Obj, targets: dict[Key, int]) -> Obj:
    """The configuration with each deployment at its target: a cluster with no traffic has nothing to scale on.

    Ray restarts an application's replicas if an `autoscaling_config` appears in its configuration, or leaves it. So one
    that is there gets a higher minimum, and a deployment that is autoscaled in its code gets a fixed size instead.
    """
    result = copy.deepcopy(serve_config)
    raised = {key: max(wanted, least(status, key)) for key, wanted in targets.items()}
    for key, wanted in (_pinned(status) | raised).items():
        _set_size(_override(result, key), wanted, "min_replicas")
    return result


def resized(serve_config: Obj, status: Obj, sizes: dict[str, int], drain_seconds: float | None = None) -> Obj:
    """The configuration with deployments at fixed sizes, by their titles. No replica restarts for it.

    With `drain_seconds`, a replica that is stopped has that long to finish its requests.
    """
    result, apps = copy.deepcopy(serve_config), {app.get("name", "default") for app in serve_config["applications"]}
    for key, deployment in deployments(status).items():
        if key[0] in apps and title(key) in sizes:
            _set_size(override := _override(result, key), sizes[title(key)], "min_replicas", "max_replicas")
            if drain_seconds is not None:
                override["graceful_shutdown_timeout_s"] = max(drain_seconds, shutdown_seconds(deployment))
    return result


def title(key: Key) -> str:
    return "/".join(key)


def shutdown_seconds(deployment: Obj) -> float:
    return float(deployment["deployment_config"].get("graceful_shutdown_timeout_s", 0))


def _override(serve_config: Obj, key: Key) -> Obj:
    """The deployment's entry, which is added if there is none."""
    app = next(app for app in serve_config["applications"] if app.get("name", "default") == key[0])
    listed: list[Obj] = app.setdefault("deployments", [])
    if not any(override.get("name") == key[1] for override in listed):
        listed.append({"name": key[1]})
    return next(override for override in listed if override.get("name") == key[1])


def _set_size(override: Obj, size: int, *bounds: str) -> None:
    if isinstance(override.get("autoscaling_config"), dict):
        override["autoscaling_config"] |= dict.fromkeys(bounds, size) | {"initial_replicas": None}
    else:
        override |= {"num_replicas": size, "autoscaling_config": None}


def proxy_options(spec: Obj) -> Obj:
    """What Serve reads only when it starts."""
    found = config(spec)
    return {key: found[key] for key in ("http_options", "grpc_options", "proxy_location") if found.get(key)}


def ports(spec: Obj) -> set[int]:
    options = proxy_options(spec)
    grpc = {dig(options, "grpc_options", "port", default=9000)} if "grpc_options" in options else set()
    return {dig(options, "http_options", "port", default=8000), *grpc}

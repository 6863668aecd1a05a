"""Ray Serve's configuration and status, as a rollout needs them."""

import copy
import json
from contextlib import suppress

from changeover import manifests, names
from changeover.api.errors import Refused
from changeover.objects import Obj, dig

Key = tuple[str, str]
"""An application's name, and a deployment's."""
# An application that can never run. While it is listed KubeRay does not switch, and the others start as usual.
GATE = {"name": names.GATE, "import_path": "changeover_holds_the_switch:gate", "route_prefix": None}
_WITHHELD = f'["{names.GATE}", '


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


def withheld(spec: Obj) -> str:
    """The Serve config inside a list, where KubeRay cannot read it, and so sends it to no cluster.

    A cluster that is serving keeps its applications. A new one gets none, and KubeRay never switches to such a one.
    """
    return _WITHHELD + json.dumps(spec.get("serveConfigV2", "")) + "]"


def without_gate(spec: Obj) -> Obj:
    text = spec.get("serveConfigV2", "")
    if names.GATE not in text:
        return spec
    if text.startswith(_WITHHELD):
        with suppress(ValueError):
            return spec | {"serveConfigV2": json.loads(text)[1]}
    found = config(spec)
    found["applications"] = [app for app in found["applications"] if app.get("name") != names.GATE]
    return spec | {"serveConfigV2": json.dumps(found, indent=1, ensure_ascii=False)}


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
    apps = {app.get("name", "default"): app for app in result["applications"]}
    raised = {key: max(wanted, least(status, key)) for key, wanted in targets.items()}
    for (app, name), wanted in (_pinned(status) | raised).items():
        listed = apps[app].setdefault("deployments", [])
        if not any(override.get("name") == name for override in listed):
            listed.append({"name": name})
        override = next(override for override in listed if override.get("name") == name)
        if isinstance(override.get("autoscaling_config"), dict):
            override["autoscaling_config"] |= {"min_replicas": wanted, "initial_replicas": None}
        else:
            override |= {"num_replicas": wanted, "autoscaling_config": None}
    return result


def proxy_options(spec: Obj) -> Obj:
    """What Serve reads only when it starts."""
    found = config(spec)
    return {key: found[key] for key in ("http_options", "grpc_options", "proxy_location") if found.get(key)}


def ports(spec: Obj) -> set[int]:
    options = proxy_options(spec)
    grpc = {dig(options, "grpc_options", "port", default=9000)} if "grpc_options" in options else set()
    return {dig(options, "http_options", "port", default=8000), *grpc}

"""Ray Serve's configuration and status, as a rollout needs them."""

import copy
import json
from contextlib import suppress

from changeover import manifests, names
from changeover.api.errors import Refused
from changeover.objects import Obj, dig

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


def deployments(status: Obj) -> dict[tuple[str, str], Obj]:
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


def autoscaled(status: Obj) -> dict[tuple[str, str], Obj]:
    scaling = {key: d["deployment_config"].get("autoscaling_config") for key, d in deployments(status).items()}
    return {key: settings for key, settings in scaling.items() if settings}


def least(status: Obj, key: tuple[str, str]) -> int:
    return int(autoscaled(status)[key]["min_replicas"])


def warm_targets(old: Obj, new: Obj) -> dict[tuple[str, str], int]:
    """For each autoscaled deployment, the replicas that the old cluster is using."""
    used = {key: len(replicas(deployment)) for key, deployment in deployments(old).items()}
    return {key: min(used[key], scaling["max_replicas"]) for key, scaling in autoscaled(new).items() if key in used}


def warmed(serve_config: Obj, status: Obj, targets: dict[tuple[str, str], int]) -> Obj:
    """The configuration with each minimum raised: a cluster with no traffic has nothing to scale on."""
    result = copy.deepcopy(serve_config)
    apps = {app.get("name", "default"): app for app in result["applications"]}
    for (app, name), wanted in targets.items():
        listed = apps[app].setdefault("deployments", [])
        if not any(override.get("name") == name for override in listed):
            listed.append({"name": name})
        override = next(override for override in listed if override.get("name") == name)
        raised = {"min_replicas": max(wanted, least(status, (app, name))), "initial_replicas": None}
        override["autoscaling_config"] = autoscaled(status)[app, name] | raised
    return result

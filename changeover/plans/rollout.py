"""Plans a change to a RayService."""

import copy
import difflib
from typing import Literal

import yaml

from changeover import names
from changeover.api.errors import Refused
from changeover.api.requests import Checks, Rollout
from changeover.kinds import Snapshot, is_suspended, kind_of, pods, ray, rayservice
from changeover.objects import Obj, annotation, controller, deleting, dig, label, merge_patch, name, uid, walk
from changeover.plans import serve, spelling, stepping
from changeover.plans.checks import check_git, check_target
from changeover.records import Limits, Move, ObjectRef, Plan, Roll
from changeover.words import count, span

KUBE_PROXY = 5.0
KUBERAY_DELAY = 60.0
_RESTARTED = "kubectl.kubernetes.io/restartedAt"
_SWITCH = "switch, and see the endpoints move"
_TOGETHER = "the old version and the new one serve together during the canary; --no-canary avoids that"
_REFERENCES = {
    **dict.fromkeys(("configMap", "configMapRef", "configMapKeyRef"), "ConfigMap"),
    **dict.fromkeys(("secret", "secretRef", "secretKeyRef"), "Secret"),
}


def serving_cluster(s: Snapshot) -> Obj:
    """The active cluster of a service that can be rolled out at all."""
    if s.target["kind"] != "RayService":
        raise Refused("only a RayService can be rolled out")
    rayservice.refuse_kueue(s)
    check_target(s)
    if _strategy(s.target["spec"]) == "NewClusterWithIncrementalUpgrade":
        raise Refused("it uses the incremental strategy, which moves traffic in its own way")
    old = next((c for c in s.parts if name(c) == rayservice.active(s.target) and not deleting(c)), None)
    if not old or is_suspended(s.target):
        raise Refused(f"it is {kind_of('rayservice').state(s)}, and has no serving cluster to roll out from")
    ray.require_kuberay(old, (1, 4), "a rollout")
    return old


def plan_rollout(s: Snapshot, request: Rollout, after: Obj, exposure: str | None) -> Plan:
    old, before = serving_cluster(s), s.target["spec"]
    if rayservice.pending(s.target):
        raise Refused(
            f"a rollout to {rayservice.pending(s.target)} is already under way. If the guard has rejected it, revert "
            "the change where it was made"
        )
    request.check_consistent()
    if request.asks_for_steps and (request.steps or not request.canary):
        flag = "--steps, since the traffic follows the workers" if request.steps else "--no-canary, which never steps"
        raise Refused(f"--max-surge and --max-unavailable cannot go with {flag}")
    if spelling.same(after, before):
        return Plan(idle="it already has this spec")
    if is_suspended(s.target | {"spec": after}):
        raise Refused("the new spec sets suspend; use `changeover suspend`")
    if any(app.get("name") == names.GATE for app in serve.config(after)["applications"]):
        raise Refused(f"the new spec lists the application {names.GATE}, which is ours; take it out")
    effect = _effect(before, after, old)
    changed = serve.with_gate(after) if effect == "new cluster" else after
    check_git(s.target, {field: changed.get(field) for field in merge_patch(before, changed)})
    checks = Checks.parse(request.model_dump(include=set(Checks.model_fields) - set(request.private)))
    roll = Roll(effect=effect, old=ObjectRef.of(old), checks=checks, ready_timeout=request.ready_timeout)
    roll.promote_timeout = request.pause_timeout
    roll.generation, roll.staged = s.target["metadata"]["generation"], request.staged
    if effect != "new cluster":
        grows = len(ray.groups(after["rayClusterConfig"])) > len(ray.groups(before["rayClusterConfig"]))
        if grows and before.get("serveConfigV2") != after.get("serveConfigV2"):
            raise Refused("KubeRay cannot take a worker group back in place; add it first, then change Serve")
        _check_drift(before, after, old)
        roll.final = grows or effect == "nothing"
        return _without_new_cluster(roll, request)
    if _strategy(after) not in (None, "NewCluster"):
        raise Refused(f"this change needs a new cluster, which upgradeStrategy {_strategy(after)} does not give")
    if shared := _redis_storage(s.target, before) & _redis_storage(s.target, after):
        raise Refused(f"both clusters would share the Redis storage namespace {shared.pop()}; change or remove it")
    if (claim := _gcs_claim(after)) and claim == _gcs_claim(before):
        raise Refused(f"both heads would write to the GCS storage on the volume claim {claim[0]}; name another")
    roll.capacity_wait = request.capacity_wait if checks.canary and not request.asks_for_steps else None
    plan = new_cluster_plan(s, roll, after, exposure)
    if request.pause:
        plan.steps.insert(-3 - checks.canary, _pause_step(request))
    if request.bake:
        plan.steps.insert(-2, f"keep {name(old)} warm for {span(request.bake)}")
    return plan


def _set_linger(s: Snapshot, roll: Roll, after: Obj, exposure: str | None) -> str | None:
    """Returns why it is longer than kube-proxy needs, if it is."""
    delays = [spec.get("rayClusterDeletionDelaySeconds") for spec in (after, s.target["spec"])]
    asked = next((delay for delay in delays if delay is not None), None)
    roll.linger = max(KUBE_PROXY, asked if asked is not None else KUBERAY_DELAY if exposure else 0)
    return "rayClusterDeletionDelaySeconds says so" if asked is not None else exposure


def plan_move(s: Snapshot, cluster: Obj, leaving: list[Obj], request: Rollout, exposure: str | None) -> Plan:
    """Replaces these workers, and leaves the spec and every other pod alone."""
    checks, workers = Checks(drain_timeout=request.drain_timeout), count(len(leaving), "worker")
    roll = Roll(effect="in place", old=ObjectRef.of(cluster), checks=checks, ready_timeout=request.ready_timeout)
    _set_linger(s, roll, s.target["spec"], exposure)
    steps = [f"add {workers} to {name(cluster)}, with replicas", f"commit: drain and remove the old {workers}"]
    return Plan(move=Move(roll=roll, pods=[*map(ObjectRef.of, leaving)], gpus=pods.gpus_held(leaving)), steps=steps)


def new_cluster_plan(s: Snapshot, roll: Roll, after: Obj, exposure: str | None) -> Plan:
    why = _set_linger(s, roll, after, exposure)
    steps = [
        f"start a new cluster behind a gate, which needs {count(ray.gpus(after['rayClusterConfig']), 'extra GPU')}",
        "wait until its replicas are warm and their pods ready",
        *([f"probe {roll.checks.probe.partition('?')[0]} on each"] if roll.checks.probe else []),
        *[_canary_step(roll.checks)] * roll.checks.canary,
        _SWITCH,
        f"drain {roll.old.name} for up to {span(roll.checks.drain_seconds)}",
        f"commit: tear {roll.old.name} down",
    ]
    notes = [f"the old cluster is kept at least {span(roll.linger)} after the switch, since {why}"] if why else []
    if roll.checks.canary:
        notes.append(_TOGETHER)
    return Plan(roll=roll, steps=steps, notes=notes)


def go_in_steps(plan: Plan, limits: Limits, expected: stepping.Forecast, request: Rollout) -> None:
    """Puts the steps in place of the start of a whole cluster and its canary."""
    assert plan.roll
    plan.roll.limits = limits
    moves, ending = list(expected.steps), plan.steps[plan.steps.index(_SWITCH) :]
    if request.pause:
        moves.insert(int(moves[0].startswith("add")), _pause_step(request))
    plan.steps = ["start the new cluster's head behind a gate", *moves, *ending]
    plan.notes = [*(note for note in plan.notes if note != _TOGETHER), *stepping.notes(expected)]
    if expected.least_capacity:
        plan.notes.append("the old version and the new one serve together until the last step")


def _pause_step(request: Rollout) -> str:
    return f"wait up to {span(request.pause_timeout)} for `changeover promote`"


def _canary_step(checks: Checks) -> str:
    shares = " and then ".join(f"about {step}%" for step in checks.steps) or "one pod's share"
    return f"send it {shares} of the traffic, and go back if its requests are plainly worse"


def _without_new_cluster(roll: Roll, request: Rollout) -> Plan:
    if request.pause:
        raise Refused("this change needs no new cluster, so there is no switch for --pause to hold")
    if request.steps:
        raise Refused("this change needs no new cluster, so there is no traffic for --steps to share")
    if roll.effect == "in place":
        check = [] if roll.final else ["see its applications run, and no more requests fail than before, or go back"]
        return Plan(roll=roll, steps=[f"change {roll.old.name} in place, with no extra cluster", *check])
    note = "KubeRay changes no pod for this; `changeover restart` makes a cluster from the new spec"
    return Plan(roll=roll, steps=["change the spec, and nothing else"], notes=[note])


def _strategy(spec: Obj) -> str | None:
    return dig(spec, "upgradeStrategy", "type") or None


def _effect(before: Obj, after: Obj, cluster: Obj) -> Literal["new cluster", "in place", "nothing"]:
    """What KubeRay will do. It compares hashes, which leave out a few fields."""
    old, new = (_hashed(spec["rayClusterConfig"], cluster) for spec in (before, after))
    kept = len(old["workerGroupSpecs"])
    if old != new | {"workerGroupSpecs": new["workerGroupSpecs"][:kept]}:
        return "new cluster"
    return "in place" if old != new or before.get("serveConfigV2") != after.get("serveConfigV2") else "nothing"


def _check_drift(before: Obj, after: Obj, cluster: Obj) -> None:
    """While KubeRay may make no new cluster, edits to the spec pile up. It acts on them as soon as it may again."""
    allowed = _strategy(after) != _strategy(before) and _strategy(after) != "None"
    if allowed and _hashed(before["rayClusterConfig"], cluster) != _hashed(cluster["spec"], cluster):
        raise Refused(
            f"{name(cluster)} was not made from the present rayClusterConfig, so with this upgradeStrategy KubeRay "
            "would replace it unchecked; change rayClusterConfig in the same rollout"
        )


def _hashed(config: Obj, cluster: Obj) -> Obj:
    hashed: Obj = {"workerGroupSpecs": []} | spelling.canonical({"rayClusterConfig": config})["rayClusterConfig"]
    ignored = ("tolerations", "schedulingGates") if ray.kuberay_at_least(cluster, (1, 5, 2)) else ()
    for group in ray.groups(hashed).values():
        for part, fields in ((group, ray.COUNTS), (dig(group, "template", "spec", default={}), ignored)):
            for field in fields:
                part.pop(field, None)
    return {field: value for field, value in hashed.items() if field not in ("upgradeStrategy", "suspend")}


def _redis_storage(service: Obj, spec: Obj) -> set[str]:
    """The storage namespace, if it is fixed. By default each cluster gets its own."""
    config = spec["rayClusterConfig"]
    env = dig(config, "headGroupSpec", "template", "spec", "containers", 0, "env", default=[])
    return {
        dig(config, "gcsFaultToleranceOptions", "externalStorageNamespace", default=""),
        annotation(service, "ray.io/external-storage-namespace"),
        *(e.get("value", "(from a reference)") for e in env if e["name"] == "RAY_external_storage_namespace"),
    } - {""}


def _gcs_claim(spec: Obj) -> tuple[str, str] | None:
    """The user's own volume and folder for Ray's embedded storage, which takes one writer at a time."""
    storage = dig(spec, "rayClusterConfig", "gcsFaultToleranceOptions", "storage", default={})
    return (storage["claimName"], storage.get("subPath", "")) if storage.get("claimName") else None


def with_image(spec: Obj, image: str) -> Obj:
    result = copy.deepcopy(spec)
    templates = [group["template"]["spec"] for group in ray.groups(result["rayClusterConfig"]).values()]
    current = {template["containers"][0].get("image") for template in templates}
    if len(current) > 1:
        raise Refused(f"its groups run different images ({', '.join(sorted(current))}); use --patch or -f")
    autoscaler = dig(result, "rayClusterConfig", "autoscalerOptions", default={})
    for container in (autoscaler, *(c for template in templates for c in pods.containers(template))):
        if container.get("image") in current:
            container["image"] = image
    return result


def restarted(spec: Obj, when: str) -> Obj:
    """The same spec, different only in the annotation that `kubectl rollout restart` uses."""
    result = copy.deepcopy(spec)
    metadata = result["rayClusterConfig"]["headGroupSpec"]["template"].setdefault("metadata", {})
    metadata.setdefault("annotations", {})[_RESTARTED] = when
    return result


def restarted_at(spec: Obj) -> str | None:
    template = dig(spec, "rayClusterConfig", "headGroupSpec", "template")
    return dig(template, "metadata", "annotations", _RESTARTED) or None


def needs_restart(before: Obj, after: Obj) -> bool:
    """Whether only a new cluster would apply the change, though KubeRay would make none for it."""
    same_cluster = spelling.same(before, after | {"serveConfigV2": before.get("serveConfigV2")})
    return same_cluster and serve.proxy_options(before) != serve.proxy_options(after)


def references(spec: Obj) -> set[tuple[str, str]]:
    """The ConfigMaps and Secrets without which its pods cannot start, by kind and name."""
    found = set()
    for node in (node for node in walk(spec["rayClusterConfig"]) if isinstance(node, dict)):
        for key, kind in _REFERENCES.items():
            if isinstance(reference := node.get(key), dict) and not reference.get("optional"):
                found.add((kind, reference.get("name") or reference.get("secretName") or ""))
    return {(kind, wanted) for kind, wanted in found if wanted}


def difference(before: Obj, after: Obj) -> str:
    def lines(spec: Obj) -> list[str]:
        config = {"serveConfigV2": spec.get("serveConfigV2", "").splitlines()}
        return yaml.safe_dump(spec | config).splitlines()

    return "\n".join(difflib.unified_diff(lines(before), lines(after), "now", "after", lineterm=""))


def selects(service: Obj, pod: Obj) -> bool:
    selector = dig(service, "spec", "selector", default={})
    return bool(selector) and all(label(pod, key) == value for key, value in selector.items())


def _serving_ports(spec: Obj, pod: Obj) -> set[int | str]:
    """HTTP's and gRPC's, by number and by name."""
    numbers = {ray.port(pod, "serve", 8000), *serve.ports(spec)}
    named = (port.get("name", "") for port in ray.container(pod).get("ports", []) if port["containerPort"] in numbers)
    return {"serve", *numbers, *named}


def check_bypass(s: Snapshot, services: list[Obj]) -> None:
    """A user's own Service onto Serve's port would send traffic through the gate, and never leave the old pods."""
    old = [pod for pod in s.pods if label(pod, ray.CLUSTER) == rayservice.active(s.target)]
    ours = {uid(obj) for obj in (s.target, *s.parts)}
    for service in (service for service in services if controller(service).get("uid") not in ours):
        ports = {p.get("targetPort", p["port"]) for p in dig(service, "spec", "ports", default=[])}
        if any(selects(service, pod) and ports & _serving_ports(s.target["spec"], pod) for pod in old):
            raise Refused(
                f"service/{name(service)} sends traffic to its pods, and KubeRay will not switch it; "
                "use the RayService's own Services, which spec.serveService can shape"
            )


def exposure(services: list[Obj], routes: list[Obj]) -> str | None:
    """What may still send requests to a pod after it has left the EndpointSlices."""
    for service in services:
        if service["spec"].get("type") in ("LoadBalancer", "NodePort") or annotation(service, "cloud.google.com/neg"):
            return f"a load balancer may point at service/{name(service)}"
    own = {name(service) for service in services}
    for route in routes:
        if route["kind"] == "ReferenceGrant":
            return f"referencegrant/{name(route)} lets routes in other namespaces point at it"
        if any(isinstance(value, str) and value in own for value in walk(route.get("spec"))):
            return f"{route['kind'].lower()}/{name(route)} points at it"
    return None

"""Gathers what a plan needs, and makes it. This only reads, so `--dry-run` calls it too."""

import asyncio
import json
import time
from datetime import datetime, timedelta

from changeover import manifests
from changeover.api.errors import Refused
from changeover.api.requests import (
    LARGEST_TEXT,
    Guard,
    ObjectRequest,
    Restart,
    Resume,
    Rollout,
    StepOptions,
    StopRequest,
    Suspend,
)
from changeover.kinds import Snapshot, kueue, pods, ray
from changeover.kube import secrets
from changeover.kube.client import ApiError, Call, Kube
from changeover.kube.snapshot import find, snapshot
from changeover.objects import Obj, Query, controller, dig, label, merge_patch, name, namespace, ref, uid
from changeover.planner import stepping
from changeover.plans import rollout, spelling
from changeover.plans.evacuation import pods_on
from changeover.plans.guard import plan_guard
from changeover.plans.resume import plan_restart, plan_resume
from changeover.plans.suspend import plan_suspend
from changeover.ray.dashboard import Ray, ask_serve
from changeover.records import Plan
from changeover.words import some

WORKLOAD_SECONDS = 5.0
"""How long a plan waits for Kueue to make a Workload that is missing."""
_NO_NOTICE = "so the work cannot be given notice; to go ahead without that, use --no-checkpoint"
# Routers whose objects we do not read: if one is installed, we cannot tell what points at a Service.
_OTHER_ROUTERS = (
    "networking.istio.io",
    "route.openshift.io",
    "traefik.io",
    "traefik.containo.us",
    "projectcontour.io",
    "getambassador.io",
    "elbv2.k8s.aws",
    "k8s.nginx.org",
    "gateway.solo.io",
    "apisix.apache.org",
    "policy.linkerd.io",
)


async def make_plan(kube: Kube, target: Obj, request: ObjectRequest, when: datetime) -> tuple[Plan, Snapshot]:
    request = await secrets.unstage(kube, request)
    deadline = time.monotonic() + WORKLOAD_SECONDS
    while True:
        try:
            return await _look_and_plan(kube, target, request, when)
        except kueue.NoWorkloadYet:
            if time.monotonic() > deadline:
                raise
        await asyncio.sleep(0.5)
        target = await find(kube, ref(target), namespace(target), uid(target))


async def _look_and_plan(kube: Kube, target: Obj, request: ObjectRequest, when: datetime) -> tuple[Plan, Snapshot]:
    s = await snapshot(kube, target, references=type(request) is not Suspend)
    serves = target["kind"] == "RayService"
    if isinstance(request, Guard):
        plan = plan_guard(s, request, await _exposure(kube, s) if serves else None)
        if plan.stop and (cluster := s.one("RayCluster")):
            # Urgent work has been waiting since the cluster was deleted, not since we noticed.
            deleted = datetime.fromisoformat(cluster["metadata"]["deletionTimestamp"])
            plan.stop.deadline = deleted + timedelta(seconds=plan.stop.timeout)
        return plan, s
    if isinstance(request, Suspend) and (until := request.ends(when)) and until <= when:
        raise Refused(f"--until {until.isoformat(timespec='seconds')} has passed")
    if isinstance(request, Restart) and (request.when_idle or request.image) and target["kind"] != "RayCluster":
        raise Refused("--when-idle and --image are for a RayCluster" + "; a RayService has `rollout --image`" * serves)
    if isinstance(request, Restart) and request.nodes and (less := await _plan_to_leave_nodes(kube, s, request)):
        return less, s
    if isinstance(request, Rollout) or (serves and isinstance(request, Restart)):
        old = rollout.serving_cluster(s)
        after = await wanted_spec(kube, target, request, when)
        plan = rollout.plan_rollout(s, wanted := as_rollout(request), after, await _exposure(kube, s))
        if plan.roll and not plan.roll.final:
            await _check_references(kube, target, after)
            await _check_reach(kube, s, name(old), "so nothing could be judged or drained", plan.roll.checks.probe)
        if plan.roll and plan.roll.effect == "new cluster" and wanted.asks_for_steps:
            rollout.go_in_steps(plan, *await stepping.as_asked(kube, s, after, wanted), wanted)
        return plan, s
    if isinstance(request, Restart) and request.asks_for_steps:
        raise Refused("--max-surge and --max-unavailable apply only to a RayService")
    if isinstance(request, Resume):
        return plan_resume(s, request), s
    assert isinstance(request, StopRequest)
    plan = plan_restart(s, request) if isinstance(request, Restart) else plan_suspend(s, request)
    if plan.stop and plan.stop.notice and plan.stop.cluster:
        await _check_reach(kube, s, plan.stop.cluster.name, _NO_NOTICE)
    return plan, s


async def _plan_to_leave_nodes(kube: Kube, s: Snapshot, request: Restart) -> Plan | None:
    """None if it takes an ordinary restart."""
    if not (there := pods_on(s, set(request.nodes))):
        return Plan(idle=f"it has no pod on {some(request.nodes)}")
    if s.target["kind"] != "RayService" or any(map(ray.is_head, there)):
        return None
    old = rollout.serving_cluster(s)
    if len(s.parts) > 1 or not await stepping.can_lose_a_worker(kube, s):
        return None
    return rollout.plan_move(s, old, there, as_rollout(request), await _exposure(kube, s))


def as_rollout(request: ObjectRequest) -> Rollout:
    """Restarting a RayService is rolling out the same spec again."""
    if isinstance(request, Rollout):
        return request
    assert isinstance(request, Restart)
    if request.checkpoint_command or request.adopt_runtime:
        raise Refused("--checkpoint-command and --adopt-runtime do not apply to a RayService")
    drain = request.checkpoint_timeout if request.checkpoint else 0
    timeouts = {"ready_timeout": request.ready_timeout} | ({} if drain is None else {"drain_timeout": drain})
    steps = request.model_dump(include=set(StepOptions.model_fields))
    return Rollout.parse({"target": request.target, "namespace": request.namespace, **timeouts, **steps})


async def wanted_spec(kube: Kube, service: Obj, request: ObjectRequest, when: datetime) -> Obj:
    """The new spec as the API server would store it: checked strictly, and with its defaults.

    Whatever it leaves as it is keeps its stored spelling, so it differs from the service's only where it has changed.
    """
    change: Obj | list[Obj]
    if isinstance(request, Rollout) and _one_change(request) == "patch":
        change = manifests.patch(request.patch or "")
    else:
        change = {"spec": merge_patch(service["spec"], await _whole_spec(kube, service, request, when))}
    try:
        after: Obj = (await kube.send_patch(service, change, dry_run=True))["spec"]
    except ApiError as error:
        if error.status not in (400, 413, 422):
            raise
        raise Refused(f"Kubernetes refuses the new spec: {error}") from None
    after = spelling.spelled_like(service["spec"], after)
    if not all(dig(group, "template", "spec", "containers") for group in _groups(after)):
        raise Refused("the new spec has no head container, or a worker group with none")
    if rollout.needs_restart(service["spec"], after):
        after = rollout.restarted(after, when.isoformat(timespec="milliseconds"))
    if max(len(json.dumps(spec)) for spec in (after, service["spec"])) > LARGEST_TEXT:
        raise Refused(f"a spec of more than {LARGEST_TEXT // 1024} KiB cannot be kept for going back")
    return after


def _groups(spec: Obj) -> list[Obj]:
    config = spec.get("rayClusterConfig")
    return [dig(config, "headGroupSpec", default={}), *dig(config, "workerGroupSpecs", default=[])]


def _one_change(request: Rollout) -> str:
    given = [field for field in ("image", "patch", "manifest", "undo") if getattr(request, field)]
    if len(given) != 1:
        raise Refused("give exactly one change: --image, --patch or -f (in JSON: image, staged or undo)")
    return given[0]


async def _whole_spec(kube: Kube, service: Obj, request: ObjectRequest, when: datetime) -> Obj:
    if not isinstance(request, Rollout):
        return rollout.restarted(service["spec"], when.isoformat(timespec="milliseconds"))
    if request.image:
        return rollout.with_image(service["spec"], request.image)
    if request.manifest:
        spec = dict(manifests.rayservice(request.manifest, name(service), namespace(service))["spec"])
        # As with `kubectl apply`, a file that says nothing of the last restart does not take it back.
        last = rollout.restarted_at(service["spec"])
        return rollout.restarted(spec, last) if last and _groups(spec)[0] and not rollout.restarted_at(spec) else spec
    if previous := (await secrets.load(kube, namespace(service), uid(service), "specs")).get("previous"):
        return dict(json.loads(previous))
    raise Refused("Changeover has finished no rollout of it, so there is nothing to undo")


async def _exposure(kube: Kube, s: Snapshot) -> str | None:
    services = await kube.list(Query("Service", namespace(s.target)))
    rollout.check_bypass(s, services)
    if others := [group for group in _OTHER_ROUTERS if group in await kube.groups()]:
        return f"we cannot tell what {others[0]} routes to it"
    try:
        kinds = ("Ingress", "HTTPRoute", "GRPCRoute", "ReferenceGrant")
        routes = await asyncio.gather(*(kube.list(Query(kind, namespace(s.target))) for kind in kinds))
    except ApiError as error:
        if error.transient:
            raise
        return f"we cannot tell what routes to it ({error})"
    own = [service for service in services if controller(service).get("uid") == uid(s.target)]
    return rollout.exposure(own, [route for listed in routes for route in listed])


async def _check_references(kube: Kube, service: Obj, after: Obj) -> None:
    for kind, wanted in sorted(rollout.references(after) - rollout.references(service["spec"])):
        where = Query(kind, namespace(service), wanted)
        if not await (kube.get(where) if kind == "Secret" else kube.list(where)):
            raise Refused(f"the new pods need {kind.lower()}/{wanted}, which does not exist; create it first")


async def _check_reach(kube: Kube, s: Snapshot, cluster: str, consequence: str, probe: str | None = None) -> None:
    """Some networks let the API server reach only a few of a pod's ports."""
    head = ray.head(s.pods, cluster)
    if not head or not pods.ready(head):
        return
    for attempts_left in (2, 1, 0):
        port = ray.port(head, "dashboard", 8265)
        try:
            await (await Ray.connect(kube, head)).job("changeover-ping")
            if probe and label(head, ray.SERVE) == "true":
                port = ray.port(head, "serve", 8000)
                await ask_serve(kube, head, Call("GET", "/-/healthz", timeout=5))
            return
        except ApiError as error:
            if not attempts_left or not error.transient:
                raise Refused(
                    f"its head pod {name(head)} is ready, but Ray cannot be reached on port {port} through the API "
                    f"server ({error}), {consequence}"
                ) from None
            await asyncio.sleep(max(0.5, error.retry_after))

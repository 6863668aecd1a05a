"""Plans the end of a run."""

from pathlib import PurePosixPath

from changeover import names
from changeover.errors import Refused
from changeover.kinds import Snapshot, kind_of, kueue, pods, ray
from changeover.objects import Obj, annotation, dig, flagged, name
from changeover.plans.checks import check_git, check_target
from changeover.records import Plan, Stop
from changeover.requests import Restart, StopOptions, Suspend
from changeover.words import count, span

DEFAULT_TIMEOUT = 300.0


def plan_suspend(s: Snapshot, request: Suspend) -> Plan:
    kind = kind_of(request.target)
    state = kind.state(s)
    if state in ("finished", "failed"):
        raise Refused(f"it has {state}")
    check_target(s)
    if state == "invalid":
        raise Refused(f"it is in ValidationFailed; rescue it first with `changeover resume {request.target}`")
    if paused(s) and state == "suspended" and not s.pods:
        return Plan(idle="already suspended")
    notice = request.checkpoint and not (kind.runs_ray and state == "suspending")
    stop = kind.stop(s, restart=isinstance(request, Restart), notice=notice)
    if not kueue.manages(s):
        check_git(s.target, stop.spec)
    plan = Plan(stop=stop, notes=kind.check_stop(s))
    if request.checkpoint_command and (not kind.runs_ray or kind.name == "RayService"):
        raise Refused(f"--checkpoint-command is for Ray jobs, and a {kind.name} runs none")
    if kind.runs_ray:
        give_notice(s, plan, stop, timeout(s.target, request))
    else:
        _check_grace(s, stop, request)
    plan.steps = _steps(s, stop, bool(command(s.target, request)))
    return plan


def paused(s: Snapshot) -> bool:
    """Whether it is meant to be suspended. A job that only waits for quota is not."""
    return flagged(s.target) and not (s.workload and kueue.active(s.workload))


def timeout(target: Obj, request: StopOptions) -> float:
    if request.checkpoint_timeout is not None:
        return request.checkpoint_timeout
    try:
        given = annotation(target, names.CHECKPOINT_TIMEOUT) or DEFAULT_TIMEOUT
        return StopOptions.parse({"checkpoint_timeout": given}).checkpoint_timeout or 0
    except Refused as error:
        raise Refused(f"annotation {names.CHECKPOINT_TIMEOUT}: {error}") from None


def command(target: Obj, request: object) -> str:
    return getattr(request, "checkpoint_command", None) or annotation(target, names.CHECKPOINT_COMMAND)


def give_notice(s: Snapshot, plan: Plan, stop: Stop, seconds: float) -> None:
    head = ray.head(s.pods, stop.cluster.name) if stop.cluster else None
    if stop.notice and not (head and pods.ready(head)):
        stop.notice = None
        plan.notes.append("the Ray head is absent or not ready, so the work gets no notice")
    stop.timeout = seconds if stop.notice else 0


def _check_grace(s: Snapshot, stop: Stop, request: Suspend) -> None:
    stop.timeout = min(map(pods.grace, s.pods), default=0)
    asked = request.checkpoint_timeout is not None or annotation(s.target, names.CHECKPOINT_TIMEOUT)
    if s.pods and request.checkpoint and asked and timeout(s.target, request) > stop.timeout:
        raise Refused(
            f"its pods have {span(stop.timeout)} to save (terminationGracePeriodSeconds), "
            f"and a --checkpoint-timeout of {span(timeout(s.target, request))} cannot lengthen that"
        )


def _steps(s: Snapshot, stop: Stop, has_command: bool) -> list[str]:
    fields = ", ".join(f"spec.{field}" for field in stop.spec)
    flag = f"deactivate workload/{name(s.workload)}" if s.workload else f"set {fields}"
    steps = {
        "jobs": ["run the checkpoint command"] * has_command + [f"give notice, and {span(stop.timeout)} to save"],
        "requests": [f"give running requests {span(stop.timeout)} to finish"],
        None: [f"leave the pods their own {span(stop.timeout)} to save"] * bool(stop.timeout),
    }[stop.notice]
    commit = f"commit: {flag if stop.spec else 'tell KubeRay to retry'}"
    steps.insert(int(has_command and stop.notice == "jobs"), "commit" if stop.flag_last else commit)
    steps += [flag] * stop.flag_last
    gpus = sum(pods.gpus(pod["spec"]) for pod in s.pods)
    return [*steps, f"see {count(len(s.pods), 'pod')} gone, which hold {count(gpus, 'GPU')}"]


def why_unresumable(run: Obj, head: Obj) -> str | None:
    """Why a Ray Train run would start from nothing, given what the helper found."""
    if run["name"].startswith("ray_train_run-"):
        return "has no RunConfig(name=...), so the next run would not find its checkpoint"
    if run["mount"] is None:
        return None
    scratch = {volume["name"] for volume in head["spec"].get("volumes", []) if "emptyDir" in volume}
    mounts = dig(head, "spec", "containers", 0, "volumeMounts", default=[])
    lost = {PurePosixPath("/"), *(PurePosixPath(m["mountPath"]) for m in mounts if m["name"] in scratch)}
    return f"stores under {run['storage']}, which goes with the pod" if PurePosixPath(run["mount"]) in lost else None

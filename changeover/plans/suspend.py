"""Plans the end of a run."""

from changeover import names
from changeover.api.errors import Refused
from changeover.api.requests import ANNOTATED, Restart, StopOptions, StopRequest, Suspend
from changeover.kinds import Snapshot, is_suspended, kind_of, kueue, pods, ray
from changeover.objects import Obj, annotation, deleting, name
from changeover.plans import containers, endings
from changeover.plans.checks import check_git, check_target, check_unfinished, notes_on_git
from changeover.records import Plan, Saving, Stop
from changeover.words import count, span

DEFAULT_TIMEOUT = 300.0


def plan_suspend(s: Snapshot, request: StopRequest) -> Plan:
    kind = kind_of(request.target)
    state = kind.state(s)
    check_unfinished(s)
    check_target(s)
    if state == "invalid":
        raise Refused(f"it is in ValidationFailed; rescue it first with `changeover resume {request.target}`")
    if paused(s) and state == "suspended" and not s.pods:
        return Plan(idle="already suspended")
    notice = request.checkpoint and not (kind.runs_ray and state == "suspending")
    stop = kind.stop(s, restart=isinstance(request, Restart), notice=notice)
    plan = Plan(stop=stop, notes=kind.check_stop(s))
    if not kueue.manages(s):
        check_git(s.target, stop.spec)
        plan.notes += notes_on_git(s.target, stop.spec) if isinstance(request, Suspend) else []
    if request.checkpoint_command and (not kind.runs_ray or kind.name == "RayService"):
        raise Refused(f"--checkpoint-command is for Ray jobs, and a {kind.name} runs none")
    options = with_annotations(s.target, request)
    if kind.runs_ray:
        give_notice(s, plan, stop, options)
    else:
        leave_to_kubelet(s, plan, stop, options)
        _check_grace(stop, options)
    plan.steps = _steps(s, stop, bool(command(s.target, request)))
    return plan


def refreshed(s: Snapshot, stop: Stop, *, restart: bool) -> Stop:
    """The same stop, for the objects as they are now. A job can end or retry while we wait for its checkpoint."""
    kind = kind_of(s.target["kind"])
    if (state := kind.state(s)) in ("finished", "failed"):
        raise Refused(f"it has {state}")
    fresh = kind.stop(s, restart=restart, notice=False)
    if fresh.run != stop.run and stop.notice:
        raise Refused("it began a new run meanwhile; ask again")
    return fresh.model_copy(update={"notice": stop.notice, "timeout": stop.timeout, "saving": stop.saving})


def paused(s: Snapshot) -> bool:
    """Whether it is meant to be suspended. A job that only waits for quota is not."""
    return is_suspended(s.target) and not (s.workload and kueue.active(s.workload))


def with_annotations(target: Obj, request: StopOptions) -> StopOptions:
    """The request's options, with those that it leaves open taken from the object."""
    if not request.checkpoint:
        return StopOptions(checkpoint=False, max_loss="any")
    options = request.model_dump(include=set(StopOptions.model_fields))
    for field in (field for field in ANNOTATED if options[field] is None):
        key = f"changeover.io/{field.replace('_', '-')}"
        try:
            options[field] = getattr(StopOptions.parse({field: annotation(target, key) or None}), field)
        except Refused as error:
            raise Refused(f"annotation {key}: {str(error).removeprefix(f'{field}: ')}") from None
    return StopOptions.parse(options)


def timeout(options: StopOptions) -> float:
    return DEFAULT_TIMEOUT if options.checkpoint_timeout is None else options.checkpoint_timeout


def command(target: Obj, request: object) -> str:
    return getattr(request, "checkpoint_command", None) or annotation(target, names.CHECKPOINT_COMMAND)


def _saving(options: StopOptions) -> Saving:
    return Saving(
        signal=options.checkpoint_signal or "SIGTERM",
        log=options.checkpoint_log,
        max_loss=options.max_loss or 0,
        unattended=options.unattended,
    )


def give_notice(s: Snapshot, plan: Plan, stop: Stop, options: StopOptions) -> None:
    """For the Ray kinds."""
    head = ray.head(s.pods, stop.cluster.name) if stop.cluster else None
    stop.saving = _saving(options)
    if stop.notice and not (head and pods.ready(head)):
        plan.notes.append("the Ray head is absent or not ready, so the work gets no notice")
        if stop.notice == "jobs" and head and pods.running(head):
            plan.unseen = [endings.unseen(stop.job or "any", "its head was not ready", stop.saving)]
        stop.notice = None
    stop.timeout = timeout(options) if stop.notice else 0


def leave_to_kubelet(s: Snapshot, plan: Plan, stop: Stop, options: StopOptions) -> None:
    """For the other kinds, whose pods save within their own grace period."""
    stop.saving, stop.timeout = _saving(options), min(map(pods.grace, s.pods), default=0)
    if not (running := [pod for pod in s.pods if pods.running(pod)]):
        return
    stop.notice = "pods"
    if options.checkpoint_log and options.max_loss != "any" and not all(map(deleting, running)):
        stop.saving.wait = timeout(options)
    if options.checkpoint:
        plan.notes += containers.warnings(running, options.checkpoint_signal)


def _check_grace(stop: Stop, options: StopOptions) -> None:
    if stop.notice and not stop.saving.wait and (options.checkpoint_timeout or 0) > stop.timeout:
        raise Refused(
            f"its pods have {span(stop.timeout)} to save (terminationGracePeriodSeconds), "
            f"and a --checkpoint-timeout of {span(timeout(options))} cannot lengthen that"
        )


def _steps(s: Snapshot, stop: Stop, has_command: bool) -> list[str]:
    fields = ", ".join(f"spec.{field}" for field in stop.spec)
    flag = f"deactivate workload/{name(s.workload)}" if s.workload else f"set {fields}"
    commit = "commit" if stop.flag_last else f"commit: {flag if stop.spec else 'tell KubeRay to retry'}"
    steps = {
        "jobs": ["run the checkpoint command"] * has_command
        + [commit, f"give notice, and {span(stop.timeout)} to save"],
        "requests": [commit, f"give running requests {span(stop.timeout)} to finish"],
        "pods": [commit, f"leave the pods their own {span(stop.timeout)} to save"],
        None: [commit],
    }[stop.notice]
    steps = [wait_step(stop.saving.wait)] * bool(stop.saving.wait) + steps + [flag] * stop.flag_last
    gpus = pods.gpus_held(s.pods)
    return [*steps, f"see {count(len(s.pods), 'pod')} gone, and {count(gpus, 'GPU')} freed"]


def wait_step(seconds: float) -> str:
    return f"wait up to {span(seconds)} for its next checkpoint"

"""The disruption budget that keeps `kubectl drain` from evicting a workload's pods while the guard moves it."""

from datetime import datetime

from changeover import names
from changeover.kinds import Snapshot, kind_of, pods
from changeover.kube import nodes
from changeover.kube.client import Kube
from changeover.objects import (
    Obj,
    Query,
    annotation,
    dig,
    label,
    merge_patch,
    name,
    namespace,
    owner_reference,
    query,
    uid,
)
from changeover.plans.guard import guarded

KIND = "PodDisruptionBudget"
MORE_THAN_ANY = 1_000_000
"""These kinds have no scale subresource, so only a whole minAvailable above their pods blocks every eviction."""
RELEASE_INTERVAL = 120.0
"""How much sooner `release --expired` lifts a budget than a worker does, since its next run may be that far off."""


def is_wanted(target: Obj) -> bool:
    return guarded(target) and annotation(target, names.ON_DRAIN).strip().lower() == "move"


def owner_uid(budget: Obj) -> str:
    return label(budget, names.BUDGET)


def covering(s: Snapshot, budgets: list[Obj]) -> Obj | None:
    """The first of these that selects any of the workload's pods."""
    near = (budget for budget in budgets if namespace(budget) == namespace(s.target))
    return next((budget for budget in near if any(selects(budget, pod) for pod in s.pods)), None)


def selects(budget: Obj, pod: Obj) -> bool:
    """An empty selector selects every pod, and none selects none."""
    if (selector := budget["spec"].get("selector")) is None:
        return False
    labels = dig(pod, "metadata", "labels", default={})

    def holds(rule: Obj) -> bool:
        found = labels.get(rule["key"]) in rule["values"] if rule.get("values") else rule["key"] in labels
        return found == (rule["operator"] in ("In", "Exists"))

    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        map(holds, selector.get("matchExpressions", []))
    )


def blocking_since(budget: Obj | None, notices: list[nodes.Notice], now: datetime) -> datetime | None:
    """`notices` are those of its pods' nodes. A node's own time moves when it is edited, so the first is kept."""
    kept = annotation(budget, names.BLOCKING_SINCE) if budget else ""
    times = [notice.since or now for notice in notices]
    return min(*times, datetime.fromisoformat(kept)) if times and kept else min(times, default=None)


def _fields(selector: Obj | None, since: datetime | None, is_lifted: bool) -> Obj:
    annotations = {names.BLOCKING_SINCE: since.isoformat()} if since else {}
    return {"metadata": {"annotations": annotations}, "spec": {} if is_lifted else {"selector": selector}}


async def _update(kube: Kube, budget: Obj, wanted: Obj) -> None:
    def change(obj: Obj) -> Obj | None:
        kept = annotation(obj, names.BLOCKING_SINCE)
        selector = obj["spec"].get("selector")
        return merge_patch(_fields(selector, datetime.fromisoformat(kept) if kept else None, not selector), wanted)

    await kube.edit(query(budget), uid(budget), change, budget)


async def keep(kube: Kube, s: Snapshot, budget: Obj | None, since: datetime | None, cap: float) -> None:
    """Makes it, or has it follow the workload's pods. Past the cap it selects none."""
    key = kind_of(s.target["kind"]).pod_label
    selector = {
        "matchExpressions": [{"key": key, "operator": "In", "values": sorted({label(pod, key) for pod in s.pods})}]
    }
    was_lifted = budget and annotation(budget, names.BLOCKING_SINCE) and not budget["spec"].get("selector")
    wanted = _fields(selector, since, bool(since and (was_lifted or (kube.now() - since).total_seconds() >= cap)))
    if budget:
        await _update(kube, budget, wanted)
        return
    wanted["metadata"] |= {
        "name": f"changeover-{uid(s.target)}",
        "namespace": namespace(s.target),
        "labels": {names.BUDGET: uid(s.target)},
        "ownerReferences": [owner_reference(s.target)],
    }
    wanted["spec"]["minAvailable"] = MORE_THAN_ANY
    await kube.create({"kind": KIND, **wanted})


async def lift_if_overdue(kube: Kube, budget: Obj, cap: float) -> bool:
    """For when no worker runs."""
    if not (selector := budget["spec"].get("selector")):
        return False
    (rule,) = selector["matchExpressions"]
    listed = await kube.list(Query("Pod", namespace(budget), labels=f"{rule['key']} in ({','.join(rule['values'])})"))
    used = {pods.node(pod) for pod in listed if not pods.ended(pod)}
    notices = [
        notice for node in await kube.list(Query("Node")) if name(node) in used and (notice := nodes.notice(node))
    ]
    since = blocking_since(budget, notices, kube.now())
    is_overdue = bool(since and (kube.now() - since).total_seconds() >= max(cap - RELEASE_INTERVAL, 0))
    await _update(kube, budget, _fields(selector, since, is_overdue))
    return is_overdue

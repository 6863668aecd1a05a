"""Finds what runs on some nodes, and plans how it leaves."""

from changeover.api.errors import Refused
from changeover.api.requests import LARGEST_EVACUATION, Evacuate
from changeover.api.results import Data, FleetResult
from changeover.kinds import DEFAULT_KINDS, pods
from changeover.kube import nodes
from changeover.kube.client import Kube
from changeover.objects import Obj, Query, name, namespace, uid
from changeover.planner import overview
from changeover.plans.evacuation import Departure, Room, plan_departure, pods_on
from changeover.words import some


class Evacuation(Data):
    nodes: list[str]
    departures: list[Departure]
    other_pods: list[str]

    def result(self) -> FleetResult:
        members = [departure.member for departure in self.departures]
        return FleetResult(operation="evacuate", members=members, nodes=self.nodes, other_pods=self.other_pods)


def room_outside(leaving: set[str], all_nodes: list[Obj], all_pods: list[Obj]) -> Room:
    return Room([node for node in all_nodes if name(node) not in leaving and not nodes.notice(node)], all_pods)


async def plan_evacuation(kube: Kube, request: Evacuate) -> Evacuation:
    kube.admit(kube.namespaces[0] if kube.namespaces else request.namespace, request.cluster)
    with nodes.explaining_denials():
        all_nodes = await kube.list(Query("Node"))
        all_pods = await kube.list(Query("Pod", fields=overview.SCHEDULED))
        leaving = set(request.nodes or map(name, await kube.list(Query("Node", labels=request.selector))))
    if unknown := leaving - set(map(name, all_nodes)):
        raise Refused(f"there is no node {some(sorted(unknown))}")
    if not leaving:
        raise Refused(f"no node matches {request.selector[:100]!r}")
    there = [pod for pod in all_pods if pods.node(pod) in leaving and not pods.ended(pod)]
    scopes = sorted({namespace(pod) for pod in there if not kube.namespaces or namespace(pod) in kube.namespaces})
    found = [
        workload.s
        for scope in scopes
        for workload in await overview.workloads(kube, scope, await overview.targets(kube, scope, kinds=DEFAULT_KINDS))
        if pods_on(workload.s, leaving)
    ]
    if max(len(found), len(leaving)) > LARGEST_EVACUATION:
        raise Refused(f"an evacuation may have {LARGEST_EVACUATION} nodes, and as many workloads; take fewer nodes")
    room, ours = room_outside(leaving, all_nodes, all_pods), {uid(pod) for s in found for pod in s.pods}
    # The largest first, since they have the fewest places to go.
    departures = [
        plan_departure(s, leaving, room, request) for s in sorted(found, key=lambda s: -pods.gpus_held(s.pods))
    ]
    for departure in (each for each in departures if request.only is not None and each.member.uid not in request.only):
        departure.member.outcome, departure.member.summary = "not started", "it came after the plan was approved"
    others = [f"{namespace(pod)}/{name(pod)}" for pod in there if uid(pod) not in ours]
    return Evacuation(nodes=sorted(leaving), departures=departures, other_pods=others[:LARGEST_EVACUATION])

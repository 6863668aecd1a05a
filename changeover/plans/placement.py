"""Which of a cluster's pods hosts which replicas, from its pods and its Serve's status."""

from collections import Counter, defaultdict
from functools import cached_property

from changeover.kinds import pods, ray
from changeover.objects import Obj, deleting, dig, label, name
from changeover.plans import serve
from changeover.plans.moves import Cluster, Worker
from changeover.records import Size

NO_STATUS: Obj = {"applications": {}}
_SERVES_OWN = ("ServeReplica", "ServeController", "ProxyActor", "HAProxyManager", "JobSupervisor")


class Placement:
    def __init__(self, raycluster: Obj, listed: list[Obj], status: Obj) -> None:
        self.raycluster, self.status = raycluster, status
        self.pods = [pod for pod in listed if label(pod, ray.CLUSTER) == name(raycluster) and not deleting(pod)]
        self.head = ray.head(self.pods, name(raycluster))
        self.workers = [pod for pod in self.pods if pod is not self.head]
        self.deployments = {serve.title(key): each for key, each in serve.deployments(status).items()}

    @property
    def asked(self) -> dict[str, int]:
        return {group: ray.group_size(spec) for group, spec in ray.worker_groups(self.raycluster["spec"]).items()}

    @property
    def asked_replicas(self) -> dict[str, int]:
        return {key: deployment["target_num_replicas"] for key, deployment in self.deployments.items()}

    @cached_property
    def _by_address(self) -> dict[str, list[tuple[str, Obj]]]:
        found = defaultdict(list)
        for key, deployment in self.deployments.items():
            for replica in (replica for replica in deployment["replicas"] if replica.get("node_ip")):
                found[replica["node_ip"]].append((key, replica))
        return found

    def replicas_on(self, pod: Obj) -> list[tuple[str, Obj]]:
        """In any state, each with its deployment's title."""
        return self._by_address.get(dig(pod, "status", "podIP"), [])

    def serving_on(self, pod: Obj) -> Counter[str]:
        """A replica that is UPDATING is only taking a new setting."""
        serving = (key for key, replica in self.replicas_on(pod) if replica["state"] in ("RUNNING", "UPDATING"))
        return Counter(serving if pods.ready(pod) else [])

    def placed(self, listed: list[Obj] | None = None) -> Counter[str]:
        """The replicas that run or are loading, on these pods or on all."""
        replicas = (each for pod in (self.pods if listed is None else listed) for each in self.replicas_on(pod))
        return Counter(key for key, replica in replicas if replica["state"] != "STOPPING")

    def size(self) -> Size:
        return Size(workers=self.asked, replicas=self.placed())

    def nodes(self, listed: list[Obj]) -> list[str]:
        """Ray's ids for those of these pods that have a proxy or a replica."""
        addresses = {dig(pod, "status", "podIP") for pod in listed} - {None}
        actors = [*self.status.get("proxies", {}).values(), *(r for pod in listed for _, r in self.replicas_on(pod))]
        return sorted({actor["node_id"] for actor in actors if actor.get("node_ip") in addresses})

    def cluster(self, full: Size) -> Cluster:
        workers = [Worker(name(p), label(p, ray.GROUP), self.serving_on(p), pods.running(p)) for p in self.workers]
        return Cluster(full, self.asked, workers, self.serving_on(self.head) if self.head else Counter())

    def is_divisible(self, actors: list[Obj], placement_groups: list[Obj]) -> bool:
        """Serve names one pod for each replica. One that uses more shows in Ray's placement groups, or its actors."""
        known = set(self.nodes([pod for pod in self.pods if pod is self.head or self.replicas_on(pod)]))
        spans = any(len({bundle["node_id"] for bundle in group["bundles"]}) > 1 for group in placement_groups)
        others = {actor["node_id"] for actor in actors if not actor["class_name"].startswith(_SERVES_OWN)}
        return not spans and others <= known

"""Ray Serve's controller, for applications like `workloads.echo`: where replicas go, and which of them stop."""

import itertools
import time
from dataclasses import dataclass, field

from changeover.local.standins.node import variable
from changeover.local.standins.scheduler import extended_resources
from changeover.objects import Obj, dig, uid

_START_SECONDS = 1
"""What a replica takes to start, before it loads its model."""
_SHUTDOWN_SECONDS = 20
_IDS = itertools.count()


@dataclass(eq=False)
class Replica:
    pod: Obj
    gpus: float
    loaded_at: float
    id: int = field(default_factory=_IDS.__next__)
    requests: int = 0
    killed_at: float | None = None
    """Set once it has been told to stop."""

    @property
    def state(self) -> str:
        return "STOPPING" if self.killed_at else "RUNNING" if time.monotonic() >= self.loaded_at else "STARTING"

    @property
    def is_killed(self) -> bool:
        return bool(self.killed_at and (not self.requests or time.monotonic() > self.killed_at))


def _actor(pod: Obj) -> Obj:
    return {"node_id": uid(pod), "node_ip": pod["status"]["podIP"]}


class Serve:
    """Each application has one deployment, Echo."""

    def __init__(self, head: Obj) -> None:
        self.head = head
        self.apps: dict[str, Obj] = {}
        self.replicas: dict[str, list[Replica]] = {}
        self.stop_first: list[str] = []
        """The nodes that our agent has named."""
        self._targets: dict[str, int] = {}
        self._timeouts: dict[str, float] = {}
        """Replicas get a new one a moment after the configuration that sets it."""

    def settings(self, app: str) -> Obj:
        return dict(dig(self.apps[app], "deployments", 0, default={}))

    def deploy(self, config: Obj, pods: list[Obj]) -> None:
        self.apps = {app["name"]: app for app in config["applications"]}
        self.replicas = {app: self.replicas.get(app, []) for app in self.apps if self._failure(app) is None}
        self.advance(pods)

    def _failure(self, app: str) -> str | None:
        if (path := self.apps[app]["import_path"]) != "echo:app":
            return f"Traceback:\nModuleNotFoundError: No module named {path.partition(':')[0]!r}"
        cannot_load = self._target(app) and not variable(self.head, "LOAD_SECONDS", "0").isdigit()
        return "ValueError: could not convert" if cannot_load else None

    def _target(self, app: str) -> int:
        """An autoscaled deployment is slow to scale down, so it keeps the most that its bounds allow."""
        if scaling := self.settings(app).get("autoscaling_config"):
            self._targets[app] = min(max(self._targets.get(app, 0), scaling["min_replicas"]), scaling["max_replicas"])
        else:
            self._targets[app] = self.settings(app)["num_replicas"]
        return self._targets[app]

    def advance(self, pods: list[Obj]) -> None:
        """The first application takes all the room that it can."""
        alive = set(map(uid, pods))
        for app, replicas in self.replicas.items():
            replicas[:] = [replica for replica in replicas if uid(replica.pod) in alive and not replica.is_killed]
            active = [replica for replica in replicas if not replica.killed_at]
            active.sort(key=lambda r: (r.state == "RUNNING", uid(r.pod) not in self.stop_first, -r.id))
            for replica in active[: max(0, len(active) - self._target(app))]:
                replica.killed_at = time.monotonic() + self._timeouts.get(app, _SHUTDOWN_SECONDS)
            self._timeouts[app] = self.settings(app).get("graceful_shutdown_timeout_s", _SHUTDOWN_SECONDS)
            for _ in range(self._target(app) - len(active)):
                if not self._place(app, pods):
                    break

    def _place(self, app: str, pods: list[Obj]) -> bool:
        gpus = dig(self.settings(app), "ray_actor_options", "num_gpus", default=0)
        free = {uid(pod): float(extended_resources(pod).total()) for pod in pods}
        own = dict.fromkeys(free, 0)
        for name, replicas in self.replicas.items():
            for node, replica in ((uid(replica.pod), replica) for replica in replicas if uid(replica.pod) in free):
                free[node], own[node] = free[node] - replica.gpus, own[node] + (name == app)
        most = self.settings(app).get("max_replicas_per_node", 100)
        if not (fitting := [pod for pod in pods if free[uid(pod)] >= gpus and own[uid(pod)] < most]):
            return False
        pod = min(fitting, key=lambda pod: own[uid(pod)])
        loaded_at = time.monotonic() + _START_SECONDS + float(variable(pod, "LOAD_SECONDS", "0"))
        self.replicas[app].append(Replica(pod, gpus, loaded_at))
        return True

    def status(self, pods: list[Obj]) -> Obj:
        self.advance(pods)
        hosts = [self.head, *(replica.pod for replicas in self.replicas.values() for replica in replicas)]
        applications = {app: self._application(app) for app in self.apps}
        return {"applications": applications, "proxies": {uid(pod): _actor(pod) for pod in hosts}}

    def _application(self, app: str) -> Obj:
        if failure := self._failure(app):
            return {"status": "DEPLOY_FAILED", "message": failure, "deployments": {}}
        replicas = [{"state": r.state, "replica_id": str(r.id), **_actor(r.pod)} for r in self.replicas[app]]
        config = {
            "autoscaling_config": self.settings(app).get("autoscaling_config"),
            "graceful_shutdown_timeout_s": self._timeouts[app],
        }
        target = self._target(app)
        deployment = {"message": "", "replicas": replicas, "deployment_config": config, "target_num_replicas": target}
        status = "RUNNING" if [replica["state"] for replica in replicas] == ["RUNNING"] * target else "DEPLOYING"
        return {"status": status, "message": "", "deployments": {"Echo": deployment}}

    def choose_replica(self) -> Replica | None:
        """Any proxy may send a request to any replica of the first application."""
        running = [replica for replica in next(iter(self.replicas.values()), []) if replica.state == "RUNNING"]
        return min(running, key=lambda replica: replica.requests, default=None)

    @property
    def needs_gpus(self) -> bool:
        return any(dig(self.settings(app), "ray_actor_options", "num_gpus") for app in self.apps)

"""Plans, and the record that a suspend leaves. Both are written down, on Kubernetes objects and in histories.

Records outlive releases. Add only fields that have defaults, and raise `version` for anything else.
"""

from datetime import datetime
from typing import Any, Literal, Self

from pydantic import ConfigDict, SerializerFunctionWrapHandler, ValidationError, model_serializer

from changeover import names
from changeover.api import requests
from changeover.api.errors import Refused
from changeover.api.results import Data, Saved
from changeover.objects import Obj, Patch, annotation, name, uid


class Stored(Data):
    """A record that is kept in an annotation."""

    model_config = ConfigDict(hide_input_in_errors=True)

    @classmethod
    def read(cls, obj: Obj, key: str) -> Self | None:
        text = annotation(obj, key)
        try:
            return cls.model_validate_json(text) if text else None
        except ValidationError:
            raise Refused(f"the {key} annotation on {name(obj)} is damaged, or from a newer release") from None

    def text(self) -> str:
        return self.model_dump_json(exclude_defaults=True)


class Tagged(Data):
    """One of several kinds that are stored in one list. Its field `kind` is written even though it is a default."""

    @model_serializer(mode="wrap")
    def _with_kind(self, dump: SerializerFunctionWrapHandler) -> Obj:
        return {"kind": self.__dict__["kind"], **dump(self)}


class ObjectRef(Data):
    """One particular object. Names are reused; UIDs are not."""

    kind: str
    name: str
    uid: str

    @classmethod
    def of(cls, obj: Obj) -> Self:
        return cls(kind=obj["kind"], name=name(obj), uid=uid(obj))


class SuspendRecord(Stored):
    """Left on a target by suspend, for resume."""

    version: Literal[1]
    restore: dict[str, bool | None] = {}
    """Fields of the spec that suspend changed, with their values before."""
    jobset: str | None = None
    images: dict[str, str] = {}
    digests: dict[str, str] = {}

    @classmethod
    def on(cls, target: Obj) -> Self | None:
        return cls.read(target, names.SUSPENDED)


class Saving(Data):
    """How a run's work is to be saved: the request's options, laid over the object's annotations."""

    signal: str = "SIGTERM"
    log: str | None = None
    max_loss: float | Literal["any"] = 0
    unattended: bool = False
    wait: float = 0
    """How long to wait for the next checkpoint before the commit point. 0 if there is none to wait for."""
    waited_in_vain: bool = False
    logged_at: datetime | None = None
    """When a pod last logged a save, by its node's clock."""
    earlier_saves: list[float] | None = None
    """When a Ray job logged its last saves before the suspend, in seconds since the epoch."""
    pods: int = 0
    """How many pods were running when the kubelet was about to signal them."""


class Stop(Data):
    """How one run is to be ended."""

    run: str = ""
    """What tells this run from the next."""
    holds: list[ObjectRef] = []
    """Owners of pods, which we keep with a finalizer until their pods are gone."""
    pods: list[str] = []
    """Label selectors for the run's pods."""
    spec: dict[str, Any] = {}
    """The fields to set on the target. Empty if it is not ours to suspend."""
    mark: SuspendRecord | None = None
    flag_last: bool = False
    """Asking for suspension would at once delete the pods or free their quota, so the work is ended first."""
    workload: str | None = None
    """The UID of the Workload that we deactivated."""
    cluster: ObjectRef | None = None
    notice: Literal["jobs", "requests", "pods"] | None = None
    """Who is given time: Ray jobs, Serve's running requests, or pods, within their own grace period."""
    saving: Saving = Saving()
    job: str | None = None
    """The Ray job to notify. Without one, all that run."""
    logs: bool = False
    """Whether there are drivers' logs to keep."""
    timeout: float = 0
    deadline: datetime | None = None
    """When the time to save ends, by the API server's clock."""


class Limits(Data):
    """What a rollout in steps may use. Both clusters' workers count together."""

    most: dict[str, int]
    """By worker group. A group may go over this only when nothing else can move."""
    most_in_all: int
    unavailable: int = 0
    """How many workers the service may be short."""


class Size(Data):
    """A cluster's."""

    workers: dict[str, int]
    """By group."""
    replicas: dict[str, int] = {}
    """By "application/deployment"."""


class Removal(Data):
    """Workers that are leaving one cluster, to make room for the other."""

    cluster: ObjectRef
    pods: list[ObjectRef]
    nodes: list[str] = []
    """Ray's ids for those whose proxies are to be drained."""
    leaves: Size
    """What the cluster then has."""
    ends_traffic: bool = False
    """What is left of the cluster cannot serve, or must not."""
    left_at: datetime | None = None
    """When the pods lost their traffic."""
    drained: bool = False


class Stepping(Data):
    """How far a rollout in steps has come. The rest is read from the two clusters."""

    limits: Limits
    new: ObjectRef
    old_size: Size
    new_size: Size
    """Its replicas are known once the new cluster has imported its applications."""
    densest: dict[str, int] = {}
    """For each old deployment, the most replicas that one worker had."""
    old_counts: dict[str, Obj]
    """The fields that set the size of each old worker group, as they were."""
    removal: Removal | None = None
    out_of_traffic: str | None = None
    """A cluster that must get none."""
    handed_back: bool = False
    """Going back has returned the capacity."""


class Roll(Data):
    """A change to a RayService. The specs themselves are in a Secret."""

    effect: Literal["new cluster", "in place", "nothing"]
    old: ObjectRef
    ours: bool = True
    """Whether we make the change, or only guard someone else's."""
    generation: int = 0
    """The RayService's, when the plan was made."""
    final: bool = False
    """Nothing can fail after the change, and taking it back would need a new cluster."""
    checks: requests.Checks
    ready_timeout: float = 3600
    linger: float = 0
    """The least time for which a cluster is kept after losing its traffic."""
    pending: ObjectRef | None = None
    """The cluster that KubeRay has begun already, for someone else's change."""
    promote_timeout: float = 3600
    limits: Limits | None = None
    """If it is to go in steps from the start."""
    capacity_wait: float | None = None
    """After how long it goes on in steps, if the new cluster lacks nodes. None if it never may."""
    held_back: str | None = None
    """Why the guard rejects the change unseen."""
    staged: str | None = None
    """The Secret that holds the probe's body and headers."""


class Move(Data):
    """How some of a RayService's workers are to be replaced, in the cluster that serves."""

    roll: Roll
    """Only for the cluster, the timeouts and the time for which a pod is kept."""
    pods: list[ObjectRef]
    gpus: int = 0


class Revival(Data):
    """How a job's failure is to be taken back."""

    failure: str
    """What tells this failure from a later one."""
    spec: dict[str, Any] = {}
    """The fields to set on the target first."""
    mark: SuspendRecord | None = None
    remove: list[ObjectRef] = []
    """The old run's Jobs and Workloads."""
    queued: bool = False
    """Whether Kueue must admit it again."""

    def spec_patch(self, target: Obj) -> Patch | None:
        spec = {field: value for field, value in self.spec.items() if target["spec"].get(field) != value}
        body: Obj = {"spec": spec} if spec else {}
        if self.mark and SuspendRecord.on(target) != self.mark:
            body["metadata"] = {"annotations": {names.SUSPENDED: self.mark.text()}}
        return Patch(target, body) if body else None


class Start(Data):
    """How a new run is to be started."""

    ours: bool = True
    """Whether we unsuspend it, or only guard someone else's resume."""
    after_stop: bool = False
    """Whether this operation ended the last run."""
    revive: Revival | None = None
    adopt: dict[str, str] | None = None
    """The runtime's images, if a TrainJob is to adopt them."""
    image: str | None = None
    """For a RayCluster, in place of `old_image`."""
    old_image: str | None = None
    timeout: float = 3600
    """How long the last run's pods have to go, and the new run's to start."""


class Plan(Data):
    """It has a `roll`, a `move`, or any of `stop` and `start`, unless it is `idle`."""

    idle: str | None = None
    """Why there is nothing to do."""
    steps: list[str] = []
    notes: list[str] = []
    stop: Stop | None = None
    unseen: list[Saved] = []
    """Work that will get no notice, and so may be lost."""
    start: Start | None = None
    roll: Roll | None = None
    move: Move | None = None

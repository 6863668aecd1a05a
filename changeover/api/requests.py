"""What can be asked for. Each model defines a command's flags, the client's argument and a workflow's JSON."""

import re
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Annotated, Any, ClassVar, Literal, Self
from urllib.parse import unquote

import durationpy
from pydantic import (
    AfterValidator,
    AwareDatetime,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    StrictBool,
    StrictInt,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from changeover.api.errors import Refused
from changeover.words import some

LARGEST_FLEET = 10_000
LARGEST_EVACUATION = 1000
LARGEST_TEXT = 256 * 1024
SIGNALS = {"HUP": 1, "INT": 2, "QUIT": 3, "USR1": 10, "USR2": 12, "TERM": 15}
"""With their numbers on Linux, where the job runs."""
_NAME = r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?"


def kind_named(word: str) -> str:
    """Accepts what kubectl does: any letter case, the plural, and a trailing API group."""
    from changeover.kinds import KINDS  # not at the top, since the adapters import this module

    kind = word.strip().lower().partition(".")[0].removesuffix("s")
    if kind not in KINDS:
        raise ValueError(f"{word[:40]!r} is not a kind that Changeover handles; use {', '.join(KINDS)}")
    return kind


def _name(text: str) -> str:
    if not re.fullmatch(_NAME, text):
        raise ValueError(f"{text[:40]!r} is not a Kubernetes name (lower case, digits, '-' and '.')")
    return text


def _target(text: str) -> str:
    kind, slash, name = text.strip().partition("/")
    if not slash:
        raise ValueError(f"write KIND/NAME, such as rayjob/train, not {text[:40]!r}")
    return f"{kind_named(kind)}/{_name(name.lower())}"


def _seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    text = re.sub(r"(?<=[smhd])(ec(ond)?|in(ute)?|(ou)?r|ay)s?", "", value.strip().lower().replace(" ", ""))
    if re.fullmatch(r"[\d.]{1,12}", text):
        return float(text)
    if not re.fullmatch(r"(\d{1,9}(\.\d{1,9})?(ms|s|m|h|d)){1,5}", text):
        raise ValueError(f"{value[:40]!r} is not a duration, such as 90s, 5m or 1h30m")
    return durationpy.from_str(text).total_seconds()


def _loss(value: Any) -> float | Literal["any"]:
    if isinstance(value, str) and value.strip().lower() == "any":
        return "any"
    try:
        return float(TypeAdapter(Seconds).validate_python(value))
    except ValidationError:
        raise ValueError(f"{str(value)[:40]!r} is neither 'any' nor a duration of up to 7 days, such as 90s") from None


def _rate(value: Any) -> float:
    text = str(value).strip()
    if re.fullmatch(r"(\d{1,2}(\.\d{1,9})? ?%|0|0?\.\d{1,20}|\d(\.\d+)?e-\d+)", text):
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    raise ValueError(f"{text[:40]!r} is not a rate under 100%, such as 2% or 0.02")


def _latency(value: Any) -> str:
    """As "250ms" or "2x"."""
    text = str(value).strip().lower()
    if re.fullmatch(r"\d{1,4}(\.\d{1,4})?x", text) and float(text[:-1]) >= 1:
        return text
    with suppress(ValueError):
        if text.endswith("s") and (seconds := _seconds(text)) > 0:
            return f"{seconds * 1000:g}ms"
    raise ValueError(f"{text[:40]!r} is neither a time, such as 250ms, nor a factor of at least 1, such as 2x")


def _steps(value: Any) -> tuple[int, ...]:
    words = value.split(",") if isinstance(value, str) else value if isinstance(value, list | tuple) else [value]
    texts = [str(word).strip().removesuffix("%") for word in words]
    steps = [int(text) for text in texts if re.fullmatch(r"[1-9]\d?|100", text)]
    if len(steps) != len(texts) or steps != sorted(set(steps)):
        raise ValueError("give rising percentages from 1 to 100, such as 10,50")
    return tuple(steps)


def _workers(value: Any) -> str:
    """As "2" or "25%"."""
    if found := re.fullmatch(r"(\d{1,5})|(\d{1,2}|100) ?%", str(value).strip(), re.ASCII):
        return str(int(found[1])) if found[1] else f"{int(found[2])}%"
    raise ValueError(f"{str(value)[:40]!r} is neither a number of workers nor a percentage, such as 1 or 25%")


def _signal(text: str) -> str:
    """Accepts what Slurm's --signal does: USR1, SIGUSR1 and 10 are the same."""
    word = text.strip().upper().removeprefix("SIG")
    if name := next((name for name, number in SIGNALS.items() if word in (name, str(number))), None):
        return f"SIG{name}"
    raise ValueError(f"{text[:40]!r} is not a signal that a job can save on; use {', '.join(SIGNALS)}")


def _one_line(text: str) -> str:
    if not text.strip() or not text.strip().replace("\t", " ").isprintable():
        raise ValueError("give a part of one line")
    return text.strip()


def _path(text: str) -> str:
    # The path is appended to the API server's pod proxy, and must not lead out of it.
    if not re.fullmatch(r"/[!-\"$-~]{0,2000}", text) or ".." in unquote(text.partition("?")[0]).split("/"):
        raise ValueError("must start with '/', and hold no spaces, '#' or '..'")
    return text


def _header(text: str) -> str:
    if not re.fullmatch(r"[\w-]+:[ -~]*", text, re.ASCII):
        raise ValueError("write it as 'Name: value'")
    if text.lower().startswith(("authorization:", "impersonate-")):
        raise ValueError("the API server's proxy keeps that header for itself, so the pod would never see it")
    return text


def _upper(value: Any) -> Any:
    return value.upper() if isinstance(value, str) else value


Name = Annotated[str, AfterValidator(_name)]
Target = Annotated[str, AfterValidator(_target)]
Seconds = Annotated[float, Field(ge=0, le=7 * 86400, strict=True), BeforeValidator(_seconds)]
Loss = Annotated[float | Literal["any"], PlainValidator(_loss)]
Signal = Annotated[str, AfterValidator(_signal)]
Path = Annotated[str, AfterValidator(_path)]
Text = Annotated[str, Field(min_length=1, max_length=LARGEST_TEXT)]
Short = Annotated[str, Field(min_length=1, max_length=1000)]
Image = Annotated[str, Field(pattern=r"^[a-zA-Z0-9][a-zA-Z0-9_.:/@-]*$", max_length=500)]
Method = Annotated[Literal["GET", "HEAD", "POST", "PUT", "OPTIONS"], BeforeValidator(_upper)]


class Model(BaseModel):
    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True, defer_build=True)

    @classmethod
    def parse(cls, value: Any) -> Self:
        """Like `model_validate`, but bad input is a refusal that names the field."""
        if not isinstance(value, dict):
            raise Refused("the input must be one JSON object")
        try:
            return cls.model_validate(value)
        except ValidationError as error:
            raise Refused(some(map(cls._explain, error.errors()))) from None

    @classmethod
    def _explain(cls, error: Any) -> str:
        field = ".".join(map(str, error["loc"]))[:60]
        if error["type"] == "extra_forbidden":
            return f"unknown field {field!r}; the fields are {', '.join(cls.model_fields)}"
        return f"{field}: {error['msg'].removeprefix('Value error, ')}".removeprefix(": ")

    def json_value(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)


class Request(Model):
    action: ClassVar[str]

    namespace: Name = "default"
    cluster: Short | None = None
    """The fingerprint of the cluster that is meant. A worker that serves another one refuses."""
    by: Short | None = None
    """Who asks, as `changeover history` will show it."""


class ObjectRequest(Request):
    # These may hold secrets. The client moves them into a Secret, and sends its name as `staged`.
    private: ClassVar[tuple[str, ...]] = (
        "checkpoint_command",
        "patch",
        "manifest",
        "probe_body",
        "probe_header",
    )

    target: Target
    uid: Short | None = None
    """Refuse unless the object has this UID."""
    staged: Name | None = None
    """A Secret of type changeover.io/staged whose keys stand in for this request's private fields."""

    def memo(self) -> dict[str, str]:
        """Lets a workflow be found by its object, whatever its id."""
        return {"object": f"{self.namespace}/{self.target}"}


class StopOptions(Model):
    checkpoint: StrictBool = True
    """Give the work notice and time before its pods go."""
    checkpoint_timeout: Seconds | None = None
    """How long to wait for the next checkpoint, and then for the work to save.  [default: its annotation, or 5m]"""
    checkpoint_signal: Signal | None = None
    """The signal on which a Ray job's trainer saves.  [default: its annotation, or TERM]"""
    checkpoint_log: Annotated[Short, AfterValidator(_one_line)] | None = None
    """Text from the log line that follows a save. The job is stopped just after the next one."""
    max_loss: Loss | None = None
    """Accept losing this much work since the last checkpoint, or 'any'.  [default: its annotation, or 0s]"""
    unattended: StrictBool = False
    """If no checkpoint comes in time, stop the job and report `forced`, instead of refusing. Schedules set this."""


ANNOTATED = ("checkpoint_timeout", "checkpoint_signal", "checkpoint_log", "max_loss")
"""The StopOptions that an object can also give for itself: max_loss is its annotation changeover.io/max-loss."""


class StartOptions(Model):
    adopt_runtime: StrictBool = False
    """Move a TrainJob to its runtime as that is now, with new images."""
    ready_timeout: Seconds = 3600.0
    """How long to wait for new pods to run."""


class StepOptions(Model):
    """For replacing a RayService's cluster where there is no room for two."""

    max_surge: Annotated[str, PlainValidator(_workers)] | None = None
    """Move a RayService in steps, with at most this many extra workers, such as 1 or 25%. With 0 it needs none."""
    max_unavailable: Annotated[str, PlainValidator(_workers)] | None = None
    """Move it in steps, with at most this many workers short.  [default: 0, or 1 with --max-surge 0]"""
    capacity_wait: Seconds = 300.0
    """With neither of those: go on in steps if part of the new cluster still has no node after this long."""

    @property
    def asks_for_steps(self) -> bool:
        return self.max_surge is not None or self.max_unavailable is not None

    @model_validator(mode="after")
    def _can_move(self) -> Self:
        if self.max_unavailable in ("0", "0%") and self.max_surge in (None, "0", "0%"):
            raise ValueError("with --max-unavailable 0 no worker could move; give a --max-surge of at least 1")
        return self


class SuspendOptions(Model):
    resume_after: Annotated[float, Field(gt=0, le=366 * 86400, strict=True), BeforeValidator(_seconds)] | None = None
    """Resume by itself after this long. It needs a configured Temporal."""
    until: AwareDatetime | None = None
    """Resume by itself at this time, such as 18:00 or 2027-03-01T08:00. In JSON, with its offset from UTC."""
    reason: Annotated[Short, AfterValidator(_one_line)] | None = None
    """Why, for `changeover list` to show."""

    @model_validator(mode="after")
    def _one_end(self) -> Self:
        if self.resume_after and self.until:
            raise ValueError("give --for or --until, not both")
        return self

    def ends(self, asked_at: datetime) -> datetime | None:
        return asked_at + timedelta(seconds=self.resume_after) if self.resume_after else self.until


class RestartOptions(Model):
    when_idle: StrictBool = False
    """Wait until a RayCluster has no running job."""
    image: Image | None = None
    """Give a RayCluster this image, between its stop and its start."""


class StopRequest(ObjectRequest, StopOptions):
    checkpoint_command: Text | None = None
    """Run this in the Ray cluster first. If it fails, the job keeps running."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for field in ("checkpoint_command", *ANNOTATED):
            if not self.checkpoint and getattr(self, field) is not None:
                raise ValueError(f"--no-checkpoint cannot go with --{field.replace('_', '-')}")
        return self


class Suspend(StopRequest, SuspendOptions):
    action = "suspend"

    in_fleet: StrictBool = False
    """If so, an object that was already suspended for good is given no timer."""


class Resume(ObjectRequest, StartOptions):
    action = "resume"

    timer: Short | None = None
    """Only if this is still the id of the object's timer."""


class Timer(ObjectRequest):
    """Resumes an object at a time. Only a suspend starts this."""

    action = "timer"

    until: AwareDatetime


class Restart(StopRequest, StartOptions, RestartOptions, StepOptions):
    action = "restart"

    revive: StrictBool = True
    """Also restart it if it has failed. A fleet never does."""
    nodes: list[Name] = Field(default=[], max_length=LARGEST_EVACUATION)
    """Only to leave this cordoned node: do nothing if it has no pod there, and of a RayService move the least."""


class Checks(Model):
    """What a rollout requires of the new pods and of the old. Guard reads these from annotations."""

    probe: Path | None = None
    """A path that must answer on every new pod before it gets traffic, and during the bake."""
    probe_method: Method = "GET"
    """The probe's HTTP method."""
    probe_body: Text | None = None
    """The probe's body."""
    probe_header: list[Annotated[str, AfterValidator(_header)]] = Field(default=[], max_length=50)
    """A header for the probe, as 'Name: value'. Repeatable."""
    probe_status: StrictInt = Field(default=200, ge=100, le=599)
    """The status that the probe must return."""
    idle_check: Path | None = None
    """A path that must return 200 on every old pod before it is deleted."""
    drain_timeout: Seconds | None = None
    """How long to wait for the old cluster's requests. Setting it accepts cutting them then.  [default: 10m]"""
    canary: StrictBool = True
    """Let the new version serve beside the old one, and judge it, before the switch."""
    steps: Annotated[tuple[int, ...], PlainValidator(_steps), PlainSerializer(list)] = ()
    """The new version's share of the traffic in each step, such as 10,50.  [default: one pod's share]"""
    step_time: Seconds = 0.0
    """Hold each step for at least this long."""
    max_error_rate: Annotated[float, PlainValidator(_rate)] | None = None
    """Go back if more of the new version's requests fail than this, such as 1%."""
    max_latency: Annotated[str, PlainValidator(_latency)] | None = None
    """Go back if the new version's p95 is above this time, such as 250ms, or this factor of the old one's, as 2x."""

    @property
    def latency_factor(self) -> float | None:
        """Set if `max_latency` is relative to the old version's."""
        return float(self.max_latency[:-1]) if self.max_latency and self.max_latency.endswith("x") else None

    @property
    def is_strict(self) -> bool:
        """Whether the user has asked for proof, so that a service which is too quiet to give it waits for them."""
        return bool(self.steps or self.max_latency) or self.max_error_rate is not None

    def check_consistent(self) -> None:
        """Refuses options that would be ignored."""
        given = self.model_dump(exclude_defaults=True)
        if not self.probe and (stray := [field for field in given if field.startswith("probe_")]):
            raise Refused(f"--{stray[0].replace('_', '-')} needs --probe, which names the path to ask")
        if not self.canary and (stray := [field for field in given if field.startswith("step")]):
            raise Refused(f"--no-canary cannot go with --{stray[0].replace('_', '-')}")

    @property
    def drain_seconds(self) -> float:
        return 600.0 if self.drain_timeout is None else self.drain_timeout


class Rollout(ObjectRequest, StepOptions, Checks):
    action = "rollout"

    image: Image | None = None
    """Run Ray from this image."""
    patch: Text | None = None
    """A JSON merge patch or JSON patch for the RayService, as JSON or YAML."""
    manifest: Text | None = None
    """The whole RayService, as JSON or YAML."""
    undo: StrictBool = False
    """Return to the spec before the last rollout."""
    pause: StrictBool = False
    """Wait for `changeover promote` before the new version gets any traffic."""
    pause_timeout: Seconds = 3600.0
    """Go back if nobody promotes in this time."""
    bake: Seconds = 0.0
    """Keep the old cluster warm for this long after the switch."""
    ready_timeout: Seconds = 3600.0
    """Go back if the new cluster is not serving in this time."""


class GuardOptions(Model):
    cap: Seconds = 60.0


class Guard(ObjectRequest, GuardOptions):
    """Care for a change that someone else made. Only workers send this."""

    action = "guard"


MEMBER_OPTIONS = {
    *StopOptions.model_fields,
    *StartOptions.model_fields,
    *StepOptions.model_fields,
    *SuspendOptions.model_fields,
    *RestartOptions.model_fields,
}
"""The fields that a fleet passes on to each of its objects."""


class Fleet(Request, StopOptions, StartOptions, SuspendOptions, RestartOptions, StepOptions):
    action = "fleet"

    operation: Literal["suspend", "resume", "restart"]
    kinds: list[Annotated[str, AfterValidator(kind_named)]] = Field(default=[], max_length=20)
    selector: str = Field(default="", max_length=4000)
    """Act on the objects with these labels."""
    all: StrictBool = False
    """Act on every object, with no selector."""
    all_namespaces: StrictBool = False
    """Look in every namespace."""
    canary: StrictInt = Field(default=0, ge=0)
    """Do this many first, and halt if any of them fails."""
    concurrency: StrictInt = Field(default=20, ge=1, le=200)
    """How many to work on at once."""
    max_failures: StrictInt | None = Field(default=None, ge=0)
    """Start no more once more than this many have failed, been refused or lost work.  [default: no limit]"""
    only: list[Short] | None = Field(default=None, max_length=LARGEST_FLEET)
    """The UIDs of the objects that a person approved. Any other is left alone."""

    @model_validator(mode="after")
    def _bounded(self) -> Self:
        if bool(self.selector.strip()) == self.all:
            raise ValueError("give either a selector (-l) or --all")
        self.member("rayjob/any", "any", "any")
        return self

    def member(self, target: str, namespace: str, uid: str) -> ObjectRequest:
        """The request for one of the fleet's objects."""
        model = REQUESTS[self.operation]
        given = self.model_dump(include={*MEMBER_OPTIONS, "by"}, exclude_defaults=True)
        if stray := given.keys() - model.model_fields.keys():
            raise ValueError(f"{', '.join(sorted(stray))} does not apply to {self.operation}")
        given |= {"restart": {"revive": False}, "suspend": {"in_fleet": True}}.get(self.operation, {})
        if not target.startswith("rayservice/"):
            given = {field: value for field, value in given.items() if field not in StepOptions.model_fields}
        return model.parse({"target": target, "namespace": namespace, "uid": uid, **given})


class Evacuate(Request, StopOptions):
    action = "evacuate"

    nodes: list[Name] = Field(default=[], max_length=LARGEST_EVACUATION)
    selector: str = Field(default="", max_length=4000)
    """Evacuate the nodes with these labels."""
    deadline: Seconds | None = None
    """Fit every wait into this time. A job with no checkpoint by then is stopped anyway, as `forced`."""
    suspend_if_no_room: StrictBool = False
    """Suspend work that has no room elsewhere, instead of leaving it running."""
    concurrency: StrictInt = Field(default=20, ge=1, le=200)
    """How many to move at once."""
    only: list[Short] | None = Field(default=None, max_length=LARGEST_EVACUATION)
    """The UIDs of the objects that a person approved. Any other is left alone."""

    @model_validator(mode="after")
    def _has_nodes(self) -> Self:
        if bool(self.nodes) == bool(self.selector.strip()):
            raise ValueError("name the nodes, or give a selector (-l), but not both")
        Suspend.parse({"target": "rayjob/any", **self.model_dump(include=set(StopOptions.model_fields))})
        return self


REQUESTS: dict[str, type[ObjectRequest]] = {m.action: m for m in (Suspend, Resume, Restart, Rollout, Guard)}


def _any_request(value: Any) -> ObjectRequest:
    return value if isinstance(value, ObjectRequest) else REQUESTS[value["action"]].parse(value["fields"])


AnyRequest = Annotated[
    ObjectRequest,
    PlainValidator(_any_request),
    PlainSerializer(lambda request: {"action": request.action, "fields": request.json_value()}),
]
"""For a field that holds a request of any type."""

"""The Python client. The CLI is built on it."""

import getpass
import os
import secrets
import socket
from collections.abc import AsyncIterator
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, NamedTuple, Self, overload
from urllib.parse import quote

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest, GetWorkflowExecutionHistoryReverseRequest
from temporalio.client import Client, WorkflowFailureError, WorkflowHandle, WorkflowQueryFailedError
from temporalio.converter import ActivitySerializationContext, WorkflowSerializationContext
from temporalio.envconfig import ClientConfig
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError

from changeover import names
from changeover.api.errors import Failed, Refused
from changeover.api.requests import Evacuate, Fleet, ObjectRequest, Request, SuspendOptions
from changeover.api.results import FleetResult, Result, Status
from changeover.kube import kubeconfig
from changeover.kube.whoami import kubernetes_user
from changeover.objects import now
from changeover.words import some

if TYPE_CHECKING:
    from changeover.embedded.home import Home

NEEDS_TEMPORAL = (
    "needs a Temporal and a worker that stay up, and the embedded ones exit when idle; "
    "set TEMPORAL_ADDRESS, and run `changeover worker`"
)
_UNREADABLE = "cannot be read by this client; give `Changeover` one with the worker's data converter"


class Progress(NamedTuple):
    step: str
    done: bool
    seconds: float
    ok: bool = True


class Handle[R: (Result, FleetResult)]:
    """A started operation. Dropping it stops nothing."""

    def __init__(
        self, temporal: Client, workflow: WorkflowHandle[object, object], model: type[R], link: str | None
    ) -> None:
        self.workflow, self.id, self.link = workflow, workflow.id, link
        self._temporal = temporal
        self._model: type[R] = model

    async def result(self) -> R:
        """Raises Refused or Failed."""
        try:
            return self._model.model_validate(await self.workflow.result())
        except WorkflowFailureError as error:
            if not isinstance(cause := error.cause, ApplicationError):
                raise Failed(f"{cause}; a worker will finish or undo whatever it had begun") from None
            failure = (Refused if cause.type == "Refused" else Failed)(cause.message)
            failure.result = Result.model_validate(cause.details[0]) if cause.details else None
            raise failure from None
        except RPCError as error:
            raise Failed(f"lost sight of {self.id}, which carries on: {error.message}") from None
        except KeyError:  # how Temporal's converter rejects an encoding that it does not know
            raise Failed(f"{self.id} has ended, and its result {_UNREADABLE}") from None

    async def cancel(self) -> None:
        """Undoes the operation if it has not reached its commit point. A fleet starts nothing new."""
        await self.workflow.cancel()

    async def progress(self) -> AsyncIterator[Progress]:
        """Each step as it begins and ends, read from the history. A check that is repeated counts as one step."""
        step, began, ended = "", now(), None
        async for at, event, summary in self._activity_events():
            if event != "scheduled":
                ended = Progress(step, True, (at - began).total_seconds(), event != "failed")
                continue
            if summary != step:
                if ended:
                    yield ended
                step, began = summary, at
                yield Progress(step, False, 0)
            ended = None
        if ended:
            yield ended

    async def _activity_events(self) -> AsyncIterator[tuple[datetime, str, str]]:
        """When each was scheduled, completed or failed, and for the first of these, its summary."""
        run: WorkflowHandle[object, object] | None = self.workflow
        while run:
            events, run = run.fetch_history_events(wait_new_event=True), None
            async for event in events:
                kind = (event.WhichOneof("attributes") or "").removesuffix("_event_attributes")
                if kind in ("activity_task_scheduled", "activity_task_completed", "activity_task_failed"):
                    summary = await self._summary(event)
                    yield event.event_time.ToDatetime(UTC), kind.removeprefix("activity_task_"), summary
                elif next_run := event.workflow_execution_continued_as_new_event_attributes.new_execution_run_id:
                    run = self._temporal.get_workflow_handle(self.id, run_id=next_run)

    async def status(self) -> Status:
        """For an operation on one object. It needs a worker to answer."""
        return Status.model_validate(await self.workflow.query("status", rpc_timeout=timedelta(seconds=5)))

    async def waiting_for(self) -> str:
        """What the current step last said that it waits for, in a heartbeat or before it slept on a timer."""
        run = await self.workflow.describe()
        for pending in run.raw_description.pending_activities:
            if payloads := pending.heartbeat_details.payloads:
                context = ActivitySerializationContext(
                    namespace=self._temporal.namespace,
                    workflow_id=self.id,
                    workflow_type=run.workflow_type,
                    activity_type=pending.activity_type.name,
                    activity_id=pending.activity_id,
                    activity_task_queue=run.task_queue,
                    is_local=False,
                )
                return str((await self._temporal.data_converter.with_context(context).decode(payloads[:1], [str]))[0])
        return await self._last_timer(run.run_id)

    async def _last_timer(self, run_id: str) -> str:
        """Its summary, read from the history: Temporal Cloud charges for a query, and a wait can last days."""
        execution = WorkflowExecution(workflow_id=self.id, run_id=run_id)
        request = GetWorkflowExecutionHistoryReverseRequest(
            namespace=self._temporal.namespace, execution=execution, maximum_page_size=1
        )
        reply = await self._temporal.workflow_service.get_workflow_execution_history_reverse(request, retry=True)
        timers = (event for event in reply.history.events if event.HasField("timer_started_event_attributes"))
        return await self._summary(timer) if (timer := next(timers, None)) else ""

    async def _summary(self, event: HistoryEvent) -> str:
        if not event.user_metadata.HasField("summary"):
            return ""
        context = WorkflowSerializationContext(namespace=self._temporal.namespace, workflow_id=self.id)
        converter = self._temporal.data_converter.with_context(context)
        return str((await converter.decode([event.user_metadata.summary], [str]))[0])

    async def status_if_known(self) -> Status | None:
        try:
            return await self.status()
        except RPCError, WorkflowQueryFailedError:
            return None


class Changeover:
    """`connect()` finds Temporal and Kubernetes as the CLI does. Or pass a Temporal client of your own."""

    def __init__(
        self,
        temporal: Client,
        *,
        task_queue: str = names.TASK_QUEUE,
        cluster: kubeconfig.Cluster | None = None,
        ui: str | None = None,
    ) -> None:
        self.temporal, self.task_queue, self.cluster, self.ui = temporal, task_queue, cluster, ui
        self._home: Home | None = None

    @classmethod
    async def connect(cls, *, context: str | None = None, kubeconfig_files: str | None = None) -> Self:
        """`kubeconfig_files` is a list in the form of KUBECONFIG, and each file in it must exist."""
        files = [path.expanduser() for path in kubeconfig.split(kubeconfig_files or "")]
        return await cls.connect_to(kubeconfig.find(context, files))

    @classmethod
    async def connect_to(cls, cluster: kubeconfig.Cluster | None) -> Self:
        """As `connect`, for a cluster that has been looked up already."""
        if temporal := await connect_configured():
            return cls(temporal, task_queue=task_queue(), cluster=cluster, ui=_ui(temporal))
        from changeover.embedded.home import Home

        cluster = kubeconfig.required(cluster)
        home = Home.of(cluster)
        server = await home.open(cluster)
        client = cls(await Client.connect(server["address"]), cluster=cluster, ui=server["ui"])
        client._home = home
        return client

    @overload
    async def run(self, request: ObjectRequest) -> Result: ...
    @overload
    async def run(self, request: Fleet | Evacuate) -> FleetResult: ...
    async def run(self, request: ObjectRequest | Fleet | Evacuate) -> Result | FleetResult:
        """Starts an operation and waits for it. Raises Refused or Failed."""
        return await (await self.start(request)).result()

    @overload
    async def start(self, request: ObjectRequest) -> Handle[Result]: ...
    @overload
    async def start(self, request: Fleet | Evacuate) -> Handle[FleetResult]: ...
    async def start(self, request: ObjectRequest | Fleet | Evacuate) -> Handle[Result] | Handle[FleetResult]:
        if self._home and isinstance(request, SuspendOptions) and request.ends(now()):
            raise Refused(f"a timer {NEEDS_TEMPORAL}")
        if self.cluster and not request.by and (user := await kubernetes_user(self.cluster)):
            request = request.model_copy(update={"by": user})
        request = self.complete(request)
        if isinstance(request, Evacuate):
            summary = f"evacuate {some(request.nodes) or request.selector}"[:200]
            return await self._start(request, "evacuate/nodes", summary, FleetResult)
        if isinstance(request, Fleet):
            scope = "all namespaces" if request.all_namespaces else request.namespace
            summary = f"{request.operation} a fleet in {scope}"
            return await self._start(request, f"fleet/{request.operation}", summary, FleetResult)
        if any(getattr(request, field, None) for field in request.private):
            request = await self._stage(request)
        name = f"{request.namespace}/{request.target}/{request.action}"
        return await self._start(request, name, f"{request.action} {request.target} in {request.namespace}", Result)

    async def promote(self, target: str, namespace: str | None = None) -> Handle[Result]:
        """Lets a rollout go on that is paused, or has too little traffic for the proof that was asked for."""
        handle = await self.current(target, namespace, ("Rollout", "Guard"))
        await handle.workflow.signal("promote")
        return handle

    async def abort(self, target: str, namespace: str | None = None) -> Handle[Result]:
        """Cancels the object's current operation. Its result then raises Failed, unless it was too late."""
        try:
            handle = await self.current(target, namespace, ("Rollout", "Restart", "Suspend", "Resume"))
        except Refused as nothing_of_ours:
            try:
                await self.current(target, namespace, ("Guard",))
            except Refused:
                raise nothing_of_ours from None
            raise Refused(
                f"the guard is looking after someone else's change to {target}, and never edits a spec; "
                "revert the change where it was made"
            ) from None
        await handle.cancel()
        return handle

    async def current(self, target: str, namespace: str | None, types: tuple[str, ...]) -> Handle[Result]:
        """The earliest running operation on an object, however it was started."""
        request = self.complete(
            ObjectRequest.parse({"target": target} | ({"namespace": namespace} if namespace else {}))
        )
        if handle := await self._earliest(request, types):
            return handle
        for server in self._home.siblings() if self._home else []:
            sibling = Changeover(await Client.connect(server["address"]), ui=server["ui"])
            if handle := await sibling._earliest(request, types):
                await self._check_may_change(request)
                return handle
        raise Refused(f"no {' or '.join(types).lower()} of {request.target} is under way in {request.namespace}")

    async def _earliest(self, request: ObjectRequest, types: tuple[str, ...]) -> Handle[Result] | None:
        name, found = request.memo()["object"], []
        search = f"ExecutionStatus = 'Running' AND WorkflowType IN ({', '.join(map(repr, types))})"
        async for run in self.temporal.list_workflows(search):
            try:
                if run.task_queue == self.task_queue and await run.memo_value("object", None) == name:
                    found.append(run)
            except Exception:  # a codec may raise anything, and another object's operation must not stop this one
                if run.id.startswith(f"{name}/"):
                    raise Refused(f"{run.id} {_UNREADABLE}") from None
        if not found:
            return None
        first = min(found, key=lambda run: run.start_time)
        workflow = self.temporal.get_workflow_handle(first.id, run_id=first.run_id)
        return Handle(self.temporal, workflow, Result, self.link(first.id))

    def complete[Q: Request](self, request: Q) -> Q:
        """Fills in what the caller's surroundings say: the namespace, the cluster and who asks."""
        known = {"by": f"{_login()}@{socket.gethostname()}"}
        if self.cluster:
            known |= {"namespace": self.cluster.namespace, "cluster": self.cluster.fingerprint}
        return request.model_copy(update={k: v for k, v in known.items() if k not in request.model_fields_set})

    def link(self, workflow_id: str = "") -> str | None:
        page = f"{self.ui}/namespaces/{quote(self.temporal.namespace, safe='')}/workflows"
        return self.ui and (f"{page}/{quote(workflow_id, safe='')}" if workflow_id else page)

    async def _start[R: (Result, FleetResult)](
        self, request: Request, name: str, summary: str, model: type[R]
    ) -> Handle[R]:
        name = f"{name}-{now():%Y%m%dT%H%M%S}-{secrets.token_hex(3)}"
        memo = request.memo() if isinstance(request, ObjectRequest) else None
        workflow = await self.temporal.start_workflow(
            request.action.title(),
            request.json_value(),
            id=name,
            task_queue=self.task_queue,
            static_summary=summary,
            memo=memo,
            rpc_timeout=timedelta(seconds=30),
        )
        return Handle(self.temporal, workflow, model, self.link(name))

    async def _check_may_change(self, request: ObjectRequest) -> None:
        """An operation has the rights of whoever started it. To steer it must not lend them to someone else."""
        from changeover.kube.client import ApiError, Kube
        from changeover.kube.snapshot import find

        try:
            async with Kube(kubeconfig.required(self.cluster)) as kube:
                await kube.send_patch(await find(kube, request.target, request.namespace), {}, dry_run=True)
        except ApiError as error:
            raise Refused(f"{request.target}: {error}") from None

    async def _stage(self, request: ObjectRequest) -> ObjectRequest:
        from changeover.kube import secrets as staging
        from changeover.kube.client import ApiError, Kube
        from changeover.kube.snapshot import find

        if request.staged:
            raise Refused("`staged` cannot go with the fields that it stands in for")
        try:
            async with Kube(self.cluster or kubeconfig.require()) as kube:
                target = await find(kube, request.target, request.namespace, request.uid)
                return await staging.stage(kube, target, request)
        except (ApiError, Refused) as error:
            raise Refused(f"{request.target}: {error}") from None


def task_queue() -> str:
    return os.environ.get("CHANGEOVER_TASK_QUEUE") or names.TASK_QUEUE


async def connect_configured() -> Client | None:
    """The Temporal that the standard settings name, if they name one."""
    try:
        settings = ClientConfig.load_client_connect_config()
        if not settings.get("target_host"):
            return None
        temporal = await Client.connect(**settings)
    except (ValueError, OSError) as error:
        raise Refused(f"Temporal's settings cannot be used: {error}") from None
    except RuntimeError as error:
        raise Failed(f"cannot connect to Temporal: {error}") from None
    await _require_namespace(temporal)
    return temporal


async def _require_namespace(temporal: Client) -> None:
    request = DescribeNamespaceRequest(namespace=temporal.namespace)
    try:
        await temporal.workflow_service.describe_namespace(request, timeout=timedelta(seconds=5))
    except RPCError as error:
        # Any other error may pass, and is left to the calls that follow, which retry.
        if error.status.name in ("NOT_FOUND", "INVALID_ARGUMENT", "PERMISSION_DENIED", "UNAUTHENTICATED"):
            raise Refused(
                f"cannot use Temporal's namespace {temporal.namespace[:100]!r} ({error.message}); "
                "check TEMPORAL_NAMESPACE, or your profile, and that your credentials are for it"
            ) from None


def _ui(temporal: Client) -> str | None:
    host, _, port = temporal.service_client.config.target_host.rpartition(":")
    if given := os.environ.get("CHANGEOVER_UI_URL"):
        return given.rstrip("/")
    if host.endswith((".tmprl.cloud", ".temporal.io")):
        return "https://cloud.temporal.io"
    return f"http://{host}:8233" if host in ("localhost", "127.0.0.1") and port == "7233" else None


def _login() -> str:
    try:
        return getpass.getuser()
    except KeyError, OSError:  # a container's user often has no name
        return f"uid {os.getuid()}"

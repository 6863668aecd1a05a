"""The Kubernetes API, on plain dictionaries. Every write, to Kubernetes or to Ray, goes through `Kube.write`."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import datetime
from typing import Any, NamedTuple, Self
from urllib.parse import quote

import aiohttp
from pydantic_core import from_json
from yarl import URL

from changeover import metrics, names
from changeover.api.errors import Refused
from changeover.kinds import RESOURCES
from changeover.kube import kubeconfig
from changeover.kube.clock import ServerClock
from changeover.kube.keepalive import keepalive_socket
from changeover.kube.login import log_in
from changeover.objects import Obj, Patch, Query, deleting, dig, query, ref, uid
from changeover.redaction import redact

TIMEOUT = 15.0
WATCH_SECONDS = 30
PAGE = 2000
LOGIN_SECONDS = 600
LOGIN_RETRY_SECONDS = 10
DISCOVERY_SECONDS = 10
LONGEST_LINE = 1 << 16
"""Of a log. A progress bar never ends its line."""


class ApiError(Exception):
    """The API server refused, or could not be reached (status 0)."""

    def __init__(self, status: int, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.status, self.retry_after = status, retry_after

    @property
    def transient(self) -> bool:
        return self.status in (0, 409, 410, 429) or self.status >= 500


class Call(NamedTuple):
    method: str
    path: str
    """Already URL-encoded."""
    body: Any = None
    params: dict[str, str] | None = None
    headers: dict[str, str] | None = None
    timeout: float = TIMEOUT


class Reply(NamedTuple):
    status: int
    body: bytes

    def json(self) -> Any:
        return from_json(self.body)


class Kube:
    def __init__(self, cluster: kubeconfig.Cluster, namespaces: Sequence[str] = (), aliases: Sequence[str] = ()):
        self.cluster, self.namespaces, self.aliases = cluster, tuple(namespaces), tuple(aliases)
        self.visited = {cluster.namespace}
        self._groups: dict[str, str] = {}
        self._versions: dict[str, list[str]] = {}
        """Each group's, the preferred one first."""
        self._kinds: dict[str, set[str]] = {}
        self._discovered = self._logged_in = float("-inf")
        self.last_command: Callable[[], float] = lambda: 0
        """When the user last ran a command. Before it, they may have signed their exec plugin in as someone else."""
        self._login_follows = 0.0
        self._login_failure: str | None = None
        self._clock = ServerClock()
        self._lock = asyncio.Lock()
        self._discovering = asyncio.Lock()

    async def __aenter__(self) -> Self:
        self._login = await log_in(self.cluster)
        self._logged_in = time.monotonic()
        connector = aiohttp.TCPConnector(limit=0, socket_factory=keepalive_socket)
        self._session = aiohttp.ClientSession(
            connector=connector, read_bufsize=4 << 20, cookie_jar=aiohttp.DummyCookieJar()
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    def admit(self, namespace: str, fingerprint: str | None = None) -> None:
        """Refuses a request that is not this worker's to serve."""
        if self.namespaces and namespace not in self.namespaces:
            raise Refused(f"this worker serves only the namespaces {', '.join(self.namespaces)}")
        if fingerprint not in (None, self.cluster.fingerprint, *self.aliases):
            raise Refused(
                "the worker serves another cluster than your kube context names. If they are one cluster "
                f"behind a proxy, start the worker with --cluster-alias {fingerprint}"
            )
        self.visited.add(namespace)

    async def get(self, where: Query, pinned: str | None = None) -> Obj | None:
        """None if there is no such object, or if the one of that name has another UID."""
        try:
            obj: Obj = (await self.read(Call("GET", await self.path(where)))).json()
        except ApiError as error:
            if error.status == 404:
                return None
            raise
        return obj if pinned in (None, uid(obj)) else None

    async def list(self, where: Query) -> list[Obj]:
        return [*(await self.listing(where))[0]]

    async def listing(self, where: Query, cached: bool = True) -> tuple[Any, str]:
        """The objects, and the version to watch from. A kind that is not installed has none."""
        params = _selector(where)
        try:
            path = await self.path(where._replace(name=""))
            # A live list of pods reads the whole namespace from etcd. The API server's cache is believed
            # when it says that there are pods, and never when it says that there are none.
            for cache in [{"resourceVersion": "0"}] * (cached and where.kind == "Pod") + [{}]:
                found = await self._all_pages(path, params, cache)
                if found["items"]:
                    break
        except ApiError as error:
            if error.status == 404:
                return [], ""
            raise
        kind = {"kind": where.kind, "apiVersion": found["apiVersion"]}
        return [kind | item for item in found["items"]], found["metadata"]["resourceVersion"]

    async def _all_pages(self, path: str, params: dict[str, str], of_first_page: dict[str, str]) -> Obj:
        items: list[Obj] = []
        of_page = of_first_page
        while True:
            call = Call("GET", path, params=params | {"limit": str(PAGE)} | of_page, timeout=60)
            page: Obj = (await self.read(call)).json()
            items += page["items"]
            if not page["metadata"].get("continue"):
                return page | {"items": items}
            of_page = {"continue": page["metadata"]["continue"]}

    async def watch(self, where: Query, version: str, seconds: int = WATCH_SECONDS) -> AsyncIterator[tuple[str, Obj]]:
        """Ends in time, even if the connection has gone silent."""
        if not version:
            await self._wait_for_group(where.kind, seconds)
            return
        params = {"watch": "1", "allowWatchBookmarks": "1", "resourceVersion": version, "timeoutSeconds": str(seconds)}
        path = await self.path(where._replace(name=""))
        call = Call("GET", path, params=params | _selector(where), timeout=seconds + 5)
        async with self._open(call) as response:
            if response.status != 200:
                raise ApiError(response.status, f"cannot watch {where.kind}s: HTTP {response.status}")
            async for line in response.content:
                event = from_json(line)
                if event["type"] == "ERROR":
                    return
                if event["type"] != "BOOKMARK":
                    yield event["type"], event["object"]

    async def _wait_for_group(self, kind: str, seconds: float) -> None:
        """For a kind that is not installed. All who wait share one request for the list of groups."""
        group, deadline = RESOURCES[kind][0].partition("/")[0], time.monotonic() + seconds
        await asyncio.sleep(DISCOVERY_SECONDS)
        while group not in await self.groups() and time.monotonic() < deadline:
            await asyncio.sleep(DISCOVERY_SECONDS)

    async def log(self, pod: Obj, timeout: float = TIMEOUT, **params: str) -> AsyncIterator[tuple[datetime, str]]:
        """A container's lines, each with the time at which its node logged it."""
        call = Call(
            "GET", await self.path(query(pod)) + "/log", params=params | {"timestamps": "true"}, timeout=timeout
        )
        async with self._open(call) as response:
            if response.status != 200:
                raise ApiError(response.status, f"cannot read the log of {ref(pod)}: HTTP {response.status}")
            rest = b""
            async for chunk in response.content.iter_any():
                *lines, rest = (rest + chunk).split(b"\n")
                rest = rest if len(rest) < LONGEST_LINE else rest[:64] + rest[-LONGEST_LINE // 2 :]
                for stamp, _, text in (line.decode(errors="replace").partition(" ") for line in lines):
                    with suppress(ValueError):  # the kubelet's own complaints have no time
                        yield datetime.fromisoformat(stamp), text

    async def create(self, obj: Obj) -> Obj:
        where = Query(obj["kind"], obj["metadata"].get("namespace", ""))
        path = await self.path(where)
        body = {"apiVersion": await self._version(where.kind)} | obj
        return dict((await self.write(Call("POST", path, body, {"fieldManager": names.MANAGER}))).json())

    async def patch(self, patch: Patch, *, dry_run: bool = False) -> Obj:
        guard = {key: patch.obj["metadata"][key] for key in ("uid", "resourceVersion")}
        body = patch.body | {"metadata": patch.body.get("metadata", {}) | guard}
        return await self.send_patch(patch.obj, body, status=patch.status, dry_run=dry_run)

    async def send_patch(self, obj: Obj, body: Any, *, status: bool = False, dry_run: bool = False) -> Obj:
        """A merge patch, or a JSON patch if it is a list, with only the guards that it holds itself."""
        style = "json-patch" if isinstance(body, list) else "merge-patch"
        params = {"fieldManager": names.MANAGER, "fieldValidation": "Strict"} | ({"dryRun": "All"} if dry_run else {})
        path = await self.path(query(obj)) + "/status" * status
        call = Call("PATCH", path, body, params, {"Content-Type": f"application/{style}+json"})
        try:
            return dict((await (self.read if dry_run else self.write)(call)).json())
        except ApiError as error:
            # An object that was deleted since it was read is a conflict like any other.
            code = 409 if error.status == 404 else error.status
            raise ApiError(code, redact(str(error), obj), error.retry_after) from None

    async def edit(
        self, where: Query, pinned: str | None, change: Callable[[Obj], Obj | None], seen: Obj | None = None
    ) -> Obj | None:
        """Reads, decides and patches, again on each conflict. Returns None if the object is gone."""
        for _ in range(10):
            obj = seen or await self.get(where, pinned)
            if not obj or not (body := change(obj)):
                return obj
            try:
                return await self.patch(Patch(obj, body, status="status" in body))
            except ApiError as error:
                if error.status != 409:
                    raise
            seen = None
        raise ApiError(409, f"{where.kind.lower()}/{where.name} keeps changing")

    async def delete(self, where: Query, pinned: str, **options: Any) -> Obj | None:
        """Returns the object, if a finalizer or its grace period keeps it."""
        body = {"preconditions": {"uid": pinned}, "propagationPolicy": "Background", **options}
        try:
            send = self.read if "dryRun" in options else self.write
            left: Obj = (await send(Call("DELETE", await self.path(where), body))).json()
        except ApiError as error:
            # A conflict usually means that the name is now another object's.
            if error.status != 404 and (error.status != 409 or pinned in map(uid, await self.list(where))):
                raise
            return None
        return left if deleting(left) else None

    async def delete_all(self, where: Query, **options: Any) -> set[str]:
        """Returns the UIDs of those that it deleted. It goes by the API server's cache, and so may miss a new one."""
        call = Call("DELETE", await self.path(where), options, _selector(where) | {"resourceVersion": "0"}, timeout=60)
        return set(map(uid, (await self.write(call)).json()["items"]))

    async def write(self, call: Call) -> Reply:
        return await self.read(call)

    async def read(self, call: Call) -> Reply:
        """Raises what the API server refuses. An error status from a pod, through the proxy, is a reply."""
        sent = time.monotonic()
        async with self._open(call) as response:
            reply = Reply(response.status, await response.read())
        if "/proxy/" not in call.path and "Date" in response.headers:
            self._clock.adjust(response.headers["Date"], time.monotonic() - sent)
        status = _status(reply) if reply.status >= 400 else None
        if status or (reply.status >= 400 and "/proxy/" not in call.path):
            message = dig(status, "message") or f"{call.method} {call.path}: HTTP {reply.status}"
            delay = response.headers.get("Retry-After", "")
            raise ApiError(reply.status, redact(message, call.body), float(delay) if delay.isdigit() else 0)
        return reply

    def now(self) -> datetime:
        """The time by the API server's clock, to within a second."""
        return self._clock.now()

    async def path(self, where: Query) -> str:
        version = await self._version(where.kind)
        scope = ["namespaces", where.namespace] if where.namespace else []
        name = quote(where.name, safe="")  # an owner's name, for one, is whatever its author typed
        parts = ["api" if version == "v1" else "apis", version, *scope, RESOURCES[where.kind][1], name]
        return "/" + "/".join(filter(None, parts))

    async def groups(self) -> dict[str, str]:
        """The API groups, each with its preferred version. None is forgotten: a restarting server lists too few."""
        async with self._discovering:
            if time.monotonic() - self._discovered > DISCOVERY_SECONDS:
                await self._discover()
        return self._groups

    async def _discover(self) -> None:
        listed = (await self.read(Call("GET", "/apis"))).json()["groups"]
        self._groups |= {group["name"]: group["preferredVersion"]["groupVersion"] for group in listed}
        self._versions |= {group["name"]: [v["groupVersion"] for v in group["versions"]] for group in listed}
        for version in self._incomplete():
            self._kinds.pop(version, None)
        self._discovered = time.monotonic()

    def _incomplete(self) -> set[str]:
        """The versions of groups in which a kind has not been found, and may yet be installed."""
        found = {kind for kinds in self._kinds.values() for kind in kinds}
        missing = {group for kind, (group, _) in RESOURCES.items() if kind not in found}
        return {version for group in missing for version in self._versions.get(group, [])}

    async def _version(self, kind: str) -> str:
        group = RESOURCES[kind][0]
        if group == "v1" or "/" in group:
            return group
        await self.groups()
        for version in self._versions.get(group, []):
            if kind in await self._kinds_of(version):
                return version
        raise ApiError(404, f"{group} is not installed, so there is no {kind}")

    async def _kinds_of(self, version: str) -> set[str]:
        """A group's preferred version need not have all its kinds, as Gateway API's long lacked ReferenceGrant."""
        if version not in self._kinds:
            listed = (await self.read(Call("GET", f"/apis/{version}"))).json()["resources"]
            self._kinds[version] = {resource["kind"] for resource in listed}
        return self._kinds[version]

    async def _renew(self, older_than: float, *, reread: bool = False) -> None:
        async with self._lock:
            if time.monotonic() - self._logged_in <= older_than:
                return
            if reread:
                self.cluster = kubeconfig.refreshed(self.cluster)
            try:
                self._login, self._login_failure = await log_in(self.cluster), None
            except Refused as error:
                self._login_failure = str(error)  # what we hold may still be good, and the server will say if not
            self._logged_in = time.monotonic()

    async def _follow_last_command(self) -> None:
        async with self._lock:
            if (command := self.last_command()) > self._login_follows:
                try:
                    self._login = await log_in(self.cluster)
                except Refused as error:
                    raise ApiError(0, f"cannot sign in again: {error}") from None
                self._login_follows, self._login_failure = command, None

    @asynccontextmanager
    async def _open(self, call: Call) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            if self.last_command() > self._login_follows:
                await self._follow_last_command()
            elif not self._lock.locked():  # a slow exec plugin must not hold up every request
                await self._renew(LOGIN_RETRY_SECONDS if self._login_failure else LOGIN_SECONDS)
            response = await self._request(call)
            if response.status == 401:
                response.release()
                # Through the proxy, it may be the pod that objects, which is no reason to take other credentials.
                await self._renew(1, reread="/proxy/" not in call.path)
                if self._login_failure:
                    raise ApiError(0, f"cannot sign in again: {self._login_failure}")
                response = await self._request(call)
            async with response:
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = error.strerror if isinstance(error, OSError) and error.strerror else type(error).__name__
            raise ApiError(0, f"no answer from {self._login.host}: {cause}") from None

    async def _request(self, call: Call) -> aiohttp.ClientResponse:
        metrics.API_REQUESTS.labels(call.method).inc()
        login, raw = self._login, isinstance(call.body, bytes)
        return await self._session.request(
            call.method,
            URL(login.host + call.path, encoded=True),
            params=call.params,
            data=call.body if raw else None,
            json=None if raw else call.body,
            headers=[*{"User-Agent": names.MANAGER, **(call.headers or {})}.items(), *login.headers],
            ssl=login.tls,
            server_hostname=login.server_name,
            proxy=login.proxy,
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(total=call.timeout),
        )


async def in_batches(calls: Iterable[Awaitable[object]], size: int = 16) -> None:
    limit = asyncio.Semaphore(size)

    async def limited(call: Awaitable[object]) -> None:
        async with limit:
            await call

    for outcome in await asyncio.gather(*map(limited, calls), return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome


def _selector(where: Query) -> dict[str, str]:
    name = re.sub(r"[\\,=]", r"\\\g<0>", where.name)
    if name:
        return {"fieldSelector": f"metadata.name={name}"}
    return {"labelSelector": where.labels} | ({"fieldSelector": where.fields} if where.fields else {})


def _status(reply: Reply) -> Obj | None:
    try:
        body = reply.json()
    except ValueError:
        return None
    return body if dig(body, "kind") == "Status" else None

"""Ray's dashboard and Serve's port, through the API server's pod proxy."""

import base64
import time
from typing import Any, Self
from urllib.parse import quote

from changeover import names
from changeover.kinds import ray
from changeover.kube.client import ApiError, Call, Kube, Reply
from changeover.objects import Obj, Query, dig, label, name, namespace, uid
from changeover.plans import serve

ENDED = ("STOPPED", "SUCCEEDED", "FAILED")
_NOT_COUNTED = {"Changeover-Probe": "true"}
RENEW_TOKEN_SECONDS = 300
_TOKEN_SECONDS = 600  # the shortest life that Kubernetes gives a token


class RayError(ApiError):
    """Ray's replies may quote a job's settings, so only their status is passed on."""


def proxy(pod: Obj, port: int, path: str) -> str:
    return f"/api/v1/namespaces/{namespace(pod)}/pods/{name(pod)}:{port}/proxy{path}"


async def ask_serve(kube: Kube, pod: Obj, call: Call) -> int:
    """The status with which a pod's Serve proxy answers."""
    path, headers = proxy(pod, ray.port(pod, "serve", 8000), call.path), (call.headers or {}) | _NOT_COUNTED
    return (await kube.read(call._replace(path=path, headers=headers))).status


class Ray:
    def __init__(self, kube: Kube, head: Obj) -> None:
        self._kube, self.head = kube, head
        self._headers: dict[str, str] = {}
        self._token_issued_at: float | None = None
        """Only for a token from Kubernetes. Ray's own does not expire."""

    @classmethod
    async def connect(cls, kube: Kube, head: Obj) -> Self:
        """Asks first whether a token is wanted: with auth off, Ray refuses any request that carries one."""
        self = cls(kube, head)
        mode = await self._send(Call("GET", "/api/authentication_mode", timeout=5), allow=404)
        if mode.status == 200 and mode.json()["authentication_mode"] != "disabled":
            await self._sign_in()
        return self

    async def _sign_in(self) -> None:
        self._headers["X-Ray-Authorization"] = f"Bearer {await self._token()}"

    async def _token(self) -> str:
        env = ray.container(self.head).get("env", [])
        variable: Obj = next((e for e in env if e["name"] == "RAY_AUTH_TOKEN"), {})
        if source := dig(variable, "valueFrom", "secretKeyRef"):
            secret = await self._kube.get(Query("Secret", namespace(self.head), source["name"]))
            variable = {"value": base64.b64decode(dig(secret, "data", source["key"], default="")).decode()}
        if variable.get("value"):
            return str(variable["value"]).strip()
        if any(e["name"] == "RAY_ENABLE_K8S_TOKEN_AUTH" and e.get("value", "").lower() in ("true", "1") for e in env):
            return await self._kubernetes_token()
        raise RayError(401, f"Ray wants a token, and pod {name(self.head)} has no RAY_AUTH_TOKEN to read")

    async def _kubernetes_token(self) -> str:
        """A token of the head's own account, which Ray must accept. Ours would give our rights to the pod's owner."""
        account = self.head["spec"].get("serviceAccountName", "default")
        pod = {"apiVersion": "v1", "kind": "Pod", "name": name(self.head), "uid": uid(self.head)}
        path = f"/api/v1/namespaces/{namespace(self.head)}/serviceaccounts/{account}/token"
        body = {"spec": {"expirationSeconds": _TOKEN_SECONDS, "boundObjectRef": pod}}
        reply = await self._kube.read(Call("POST", path, body))  # it stores nothing, so a dry run may ask too
        self._token_issued_at = time.monotonic()
        return str(reply.json()["status"]["token"])

    async def job(self, job: str) -> Obj | None:
        reply = await self._send(Call("GET", f"/api/jobs/{quote(job, safe='')}"), allow=404)
        return reply.json() if reply.status == 200 else None

    async def jobs(self) -> list[Obj]:
        return list((await self._send(Call("GET", "/api/jobs/"))).json())

    async def submit(self, job: str, entrypoint: str, runtime_env: Obj | None = None) -> None:
        """Does nothing if the job exists."""
        if not await self.job(job):
            body = {"submission_id": job, "entrypoint": entrypoint, "runtime_env": runtime_env or {}}
            await self._send(Call("POST", "/api/jobs/", body))

    async def stop(self, job: str) -> None:
        await self._send(Call("POST", f"/api/jobs/{quote(job, safe='')}/stop"), allow=404)

    async def log(self, job: str) -> str:
        """The whole log, so only for jobs of ours."""
        return str((await self._send(Call("GET", f"/api/jobs/{job}/logs"))).json()["logs"])

    async def tail(self, job: str, lines: int) -> str:
        """A driver's log can be gigabytes, and this is the one call that fetches only its end."""
        if not (node := dig(await self.job(job), "driver_node_id")):
            return ""
        return await self.tail_file(node, f"job-driver-{job}.log", lines)

    async def tail_file(self, node: str, filename: str, lines: int) -> str:
        params = {"node_id": node, "filename": filename, "lines": str(lines)}
        reply = await self._send(Call("GET", "/api/v0/logs/file", params=params, timeout=3))
        text = reply.body.decode(errors="replace")
        token = self._headers.get("X-Ray-Authorization", "").removeprefix("Bearer ")
        return text.replace(token, "***") if token else text

    async def put_package(self, package: str, content: bytes) -> None:
        await self._send(Call("PUT", f"/api/packages/gcs/{package}", content))

    async def serve(self) -> Obj:
        return dict((await self._send(Call("GET", "/api/serve/applications/"))).json())

    async def listed(self, resource: str, state: str) -> list[Obj]:
        """From Ray's state API, such as the actors that are ALIVE."""
        only = {"filter_keys": "state", "filter_predicates": "=", "filter_values": state}
        params = only | {"limit": "10000", "detail": str(resource == "placement_groups")}
        reply = await self._send(Call("GET", f"/api/v0/{resource}", params=params))
        return list(reply.json()["data"]["result"]["result"])

    async def deploy(self, config: Obj) -> None:
        await self._send(Call("PUT", "/api/serve/applications/", config, timeout=60))

    async def open_gate(self, spec: Obj) -> bool:
        """Takes off a gate that is not in the RayService's spec, which KubeRay would never notice. True if it did."""
        config = serve.config(spec)
        shut = serve.GATE not in config["applications"] and names.GATE in (await self.serve())["applications"]
        if shut:
            await self.deploy(config)
        return shut

    async def _send(self, call: Call, allow: int = 200) -> Reply:
        if self._token_issued_at is not None and time.monotonic() - self._token_issued_at > RENEW_TOKEN_SECONDS:
            await self._sign_in()
        path = proxy(self.head, ray.port(self.head, "dashboard", 8265), call.path)
        send: Any = self._kube.read if call.method == "GET" else self._kube.write
        reply: Reply = await send(call._replace(path=path, headers=self._headers))
        if reply.status not in (200, allow):
            cluster = label(self.head, ray.CLUSTER)
            raise RayError(reply.status, f"Ray on {cluster} answered {call.method} {call.path} with {reply.status}")
        return reply

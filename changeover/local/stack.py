"""Starts the local stack. Temporal, etcd, the API server and the controller manager are real."""

import asyncio
import json
import secrets
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from changeover.embedded import programs
from changeover.kube import kubeconfig
from changeover.kube.client import Call, Kube
from changeover.local import standins
from changeover.objects import Query

WHAT_IS_REAL = (
    "Real: Temporal, etcd, the Kubernetes API server and controller manager, and Changeover.\n"
    "Stand-ins: the node, KubeRay, Trainer, JobSet, Kueue and Ray. Their timings measure nothing."
)
_GO = {"GOGC": "300"}
"""The servers collect garbage less often, which trades memory for CPU."""


@dataclass
class Stack:
    folder: Path
    temporal: str = ""
    ui: str = ""

    @property
    def kubeconfig(self) -> Path:
        return self.folder / "kubeconfig"

    @property
    def env(self) -> dict[str, str]:
        return {"KUBECONFIG": str(self.kubeconfig), "TEMPORAL_ADDRESS": self.temporal, "CHANGEOVER_UI_URL": self.ui}


class ControlPlane:
    def __init__(self, folder: Path) -> None:
        self.folder, self.kubeconfig = folder, folder / "kubeconfig"
        self.etcd_port, self.peer_port, self.port = programs.free_ports(3)
        self._api_server = AsyncExitStack()
        token = secrets.token_hex(16)
        (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        cluster = {"server": f"https://127.0.0.1:{self.port}", "certificate-authority": "certs/apiserver.crt"}
        config = {
            "current-context": "local",
            "contexts": [{"name": "local", "context": {"cluster": "local", "user": "admin"}}],
            "clusters": [{"name": "local", "cluster": cluster}],
            "users": [{"name": "admin", "user": {"token": token}}],
        }
        self.kubeconfig.write_text(json.dumps({"apiVersion": "v1", "kind": "Config", **config}))
        # Calls to pods arrive on the stand-ins' socket, so no pod's address is ever dialled.
        connection = {"proxyProtocol": "HTTPConnect", "transport": {"uds": {"udsName": str(folder / "pods.sock")}}}
        egress = {"apiVersion": "apiserver.k8s.io/v1beta1", "kind": "EgressSelectorConfiguration"}
        selections = {"egressSelections": [{"name": "cluster", "connection": connection}]}
        (folder / "egress.json").write_text(json.dumps(egress | selections))

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        folder, url = self.folder, f"http://127.0.0.1:{self.etcd_port}"
        etcd = [await programs.install("etcd"), f"--data-dir={folder / 'etcd'}", "--unsafe-no-fsync"]
        etcd += [f"--listen-client-urls={url}", f"--advertise-client-urls={url}"]
        etcd += [f"--listen-peer-urls=http://127.0.0.1:{self.peer_port}"]
        manager = [await programs.install("kube-controller-manager"), f"--kubeconfig={self.kubeconfig}"]
        manager += ["--leader-elect=false", "--secure-port=0", "--kube-api-qps=500", "--kube-api-burst=500"]
        manager += ["--controllers=garbagecollector,disruption,job,endpoint,endpointslice,namespace"]
        imitations = [sys.executable, "-m", standins.__name__, str(folder)]
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(programs.running(etcd, folder / "etcd.log", _GO))
            await stack.enter_async_context(self._api_server)
            await self.start_api_server()
            log = folder / "stand-ins.log"
            process = await stack.enter_async_context(programs.running(imitations, log))
            await programs.wait_until(lambda: asyncio.to_thread((folder / "pods.sock").stat), process, log)
            # Last, so that its garbage collector finds the custom kinds at once.
            await stack.enter_async_context(programs.running(manager, folder / "controller-manager.log", _GO))
            yield

    async def start_api_server(self) -> None:
        """Ends the running one first, if there is one."""
        await self._api_server.aclose()
        folder, log = self.folder, self.folder / "api-server.log"
        settings = {
            "etcd-servers": f"http://127.0.0.1:{self.etcd_port}",
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "secure-port": self.port,
            "cert-dir": folder / "certs",
            "token-auth-file": folder / "tokens.csv",
            "authorization-mode": "RBAC",
            "service-account-issuer": "https://kubernetes.default.svc",
            "service-account-key-file": folder / "certs/apiserver.key",
            "service-account-signing-key-file": folder / "certs/apiserver.key",
            "service-cluster-ip-range": "10.96.0.0/16",
            "endpoint-reconciler-type": "none",
            "enable-admission-plugins": "OwnerReferencesPermissionEnforcement",  # as on OpenShift
            "disable-admission-plugins": "ServiceAccount",
            "egress-selector-config-file": folder / "egress.json",
            "feature-gates": "SizeBasedListCostEstimate=false,WatchList=false",  # etcd 3.4 supports neither
        }
        command = [await programs.install("kube-apiserver"), *(f"--{key}={value}" for key, value in settings.items())]

        async def ready() -> None:
            async with Kube(kubeconfig.require(files=str(self.kubeconfig))) as kube:
                await kube.read(Call("GET", "/readyz"))
                assert await kube.get(Query("Namespace", name="default"))

        await programs.wait_until(
            ready, await self._api_server.enter_async_context(programs.running(command, log, _GO)), log
        )


@asynccontextmanager
async def local_stack(folder: Path) -> AsyncIterator[Stack]:
    """`folder` must be private and empty, with a path short enough for a Unix socket."""
    temporal = await programs.find("temporal")
    async with ControlPlane(folder).running(), programs.temporal_server(temporal, folder) as server:
        yield Stack(folder, server.address, server.ui)

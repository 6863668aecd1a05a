"""Which cluster the user means, by kubectl's rules. The `kubernetes` package takes a second to import, and lets
the last file's current-context win where kubectl takes the first's."""

import base64
import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

import yaml

from changeover.errors import Refused
from changeover.objects import Obj, dig

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


@dataclass(frozen=True)
class Cluster:
    files: str
    """As in KUBECONFIG. Empty for the pod's own service account."""
    context: str
    server: str
    user: str
    namespace: str
    fingerprint: str
    """Of its certificate authority, which is the same from inside the cluster and from outside."""


def find(context: str | None = None, files: str | None = None) -> Cluster | None:
    """None if there is neither a kubeconfig nor a service account."""
    listed = (files or os.environ.get("KUBECONFIG") or "~/.kube/config").split(os.pathsep)
    paths = [path for path in (Path(p).expanduser().absolute() for p in listed if p) if path.is_file()]
    configs = {path: _load(path) for path in paths}
    context = context or next((c["current-context"] for c in configs.values() if c.get("current-context")), None)
    if not context:
        if not (os.environ.get("KUBERNETES_SERVICE_HOST") and ACCOUNT.is_dir()):
            return None
        namespace = (ACCOUNT / "namespace").read_text().strip()
        return Cluster("", "", "in-cluster", "", namespace, _fingerprint((ACCOUNT / "ca.crt").read_bytes()))
    _, chosen = _entry(configs, "context", context)
    path, cluster = _entry(configs, "cluster", chosen.get("cluster", ""))
    try:
        authority = base64.b64decode(cluster.get("certificate-authority-data", ""))
        if file := cluster.get("certificate-authority"):
            authority = (path.parent / file).read_bytes()
    except (OSError, ValueError) as error:
        raise Refused(f"cannot read the certificate authority of context {context}: {error}") from None
    server = cluster.get("server", "")
    return Cluster(
        files=os.pathsep.join(map(str, paths)),
        context=context,
        server=server,
        user=chosen.get("user", ""),
        namespace=chosen.get("namespace") or "default",
        fingerprint=_fingerprint(authority or server.encode()),
    )


def require(context: str | None = None, files: str | None = None) -> Cluster:
    if cluster := find(context, files):
        return cluster
    raise Refused("no cluster is configured: set KUBECONFIG, or try `changeover local up`")


def _load(path: Path) -> Obj:
    try:
        config = yaml.load(path.read_bytes(), yaml.CSafeLoader) or {}
    except (OSError, yaml.YAMLError) as error:
        raise Refused(f"cannot read the kubeconfig {path}: {type(error).__name__}") from None
    if not isinstance(config, dict):
        raise Refused(f"{path} is not a kubeconfig")
    return config


def _entry(configs: dict[Path, Obj], kind: str, name: str) -> tuple[Path, Obj]:
    for path, config in configs.items():
        for entry in config.get(f"{kind}s") or []:
            if entry.get("name") == name:
                return path, dig(entry, kind, default={})
    raise Refused(f"the kubeconfig has no {kind} named {name!r}")


def _fingerprint(authority: bytes) -> str:
    first = authority.partition(b"-----END")[0]
    return hashlib.sha256(b"".join(first.split())).hexdigest()[:16]

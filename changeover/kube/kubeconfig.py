"""Which cluster and user are meant, by kubectl's rules. The `kubernetes` package takes a second to import, and
merges files in another way than kubectl does."""

import base64
import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from changeover.api.errors import Refused
from changeover.kube.kubeconfig_file import Endpoint, Impersonation, Kubeconfig, User, read

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


@dataclass(frozen=True)
class Cluster:
    files: tuple[Path, ...]
    """Empty for the pod's own service account."""
    context: str
    server: str
    user: str
    namespace: str
    fingerprint: str
    """Of its certificate authority, which is the same from inside the cluster and from outside."""
    endpoint: Endpoint = field(default_factory=Endpoint, repr=False)
    credentials: User = field(default_factory=User, repr=False)


def find(context: str | None = None, files: str | Sequence[Path] | None = None) -> Cluster | None:
    """None if there is neither a kubeconfig nor a service account.

    Each path in `files` must exist, as with --kubeconfig. A string stands in for KUBECONFIG, in which kubectl passes
    over missing files.
    """
    listed = files or os.environ.get("KUBECONFIG")
    if listed and not isinstance(listed, str):
        paths = list(listed)
    else:
        candidates = split(listed) if listed else [Path(os.path.expanduser("~/.kube/config"))]
        paths = [path for path in candidates if not _is_missing(path)]
    configs = {path: read(path) for path in map(Path.absolute, paths)}
    if context := context or next((c.current_context for c in configs.values() if c.current_context), None):
        return _resolve(configs, context)
    if not files and os.environ.get("KUBERNETES_SERVICE_HOST") and ACCOUNT.is_dir():
        namespace = (ACCOUNT / "namespace").read_text().strip()
        return Cluster((), "", "in-cluster", "", namespace, _fingerprint((ACCOUNT / "ca.crt").read_bytes()))
    # A request that names no cluster is served by any worker, which is not what someone with a kubeconfig means.
    if listed and not configs:
        raise Refused(f"no cluster is configured: the kubeconfig {listed} does not exist")
    if listed or any(config.contexts for config in configs.values()):
        raise Refused(f"no cluster is configured: {', '.join(map(str, configs))} has no current context; use --context")
    return None


def require(context: str | None = None, files: str | Sequence[Path] | None = None) -> Cluster:
    return required(find(context, files))


def required(cluster: Cluster | None) -> Cluster:
    if not cluster:
        raise Refused("no cluster is configured: set KUBECONFIG, or try `changeover local up`")
    return cluster


def split(listed: str) -> list[Path]:
    """The paths in a list such as KUBECONFIG."""
    return [Path(name) for name in listed.split(os.pathsep) if name]


def refreshed(cluster: Cluster) -> Cluster:
    """With the token or certificate that the files now hold, unless they now mean another cluster or user."""

    def meaning(one: Cluster) -> tuple[object, ...]:
        impersonation = one.credentials.model_dump(include=set(Impersonation.model_fields))
        return one.server, one.user, impersonation, one.credentials.plugin

    try:
        latest = require(cluster.context, cluster.files) if cluster.files else cluster
    except Refused:
        return cluster
    return latest if meaning(latest) == meaning(cluster) else cluster


def _is_missing(path: Path) -> bool:
    """A file that we may not look at is not missing: to pass over it could select another cluster."""
    try:
        path.stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False


def _resolve(configs: dict[Path, Kubeconfig], name: str) -> Cluster:
    last_first = list(reversed(configs.values()))  # the first file to define a name supplies its whole entry
    contexts = {entry.name: entry.context for config in last_first for entry in config.contexts}
    endpoints = {entry.name: entry.cluster for config in last_first for entry in config.clusters}
    users = {entry.name: entry.user for config in last_first for entry in config.users}
    if not (context := contexts.get(name)):
        raise Refused(f"the kubeconfig has no context named {name!r}")
    if not (endpoint := endpoints.get(context.cluster)):
        raise Refused(f"the kubeconfig has no cluster named {context.cluster!r}")
    user = users.get(context.user, User())
    if fault := _fault(endpoint, user):
        raise Refused(f"context {name} has {fault}")
    try:
        authority = authority_of(endpoint)
    except (OSError, ValueError) as error:
        raise Refused(f"cannot read the certificate authority of context {name}: {error}") from None
    return Cluster(
        files=tuple(configs),
        context=name,
        server=endpoint.server,
        user=context.user,
        namespace=context.namespace,
        fingerprint=_fingerprint(authority or endpoint.server.encode()),
        endpoint=endpoint,
        credentials=user,
    )


def _fault(endpoint: Endpoint, user: User) -> str | None:
    """What kubectl would not accept either."""
    authorities = list(filter(None, (endpoint.certificate_authority, endpoint.certificate_authority_data)))
    impersonates = user.as_uid or user.as_groups or user.as_user_extra
    plugin = user.exec
    faults = {
        "a cluster with no server": not endpoint.server,
        "both certificate-authority and its data": len(authorities) > 1,
        "both a certificate authority and insecure-skip-tls-verify": authorities and endpoint.insecure_skip_tls_verify,
        "both client-certificate and its data": user.client_certificate and user.client_certificate_data,
        "both client-key and its data": user.client_key and user.client_key_data,
        "both a token and a password": user.token and (user.username or user.password),
        "both exec and auth-provider": plugin and user.auth_provider,
        "an exec plugin with no command or no apiVersion": plugin and not (plugin.command and plugin.api_version),
        "as-uid, as-groups or as-user-extra without `as`": impersonates and not user.as_user,
    }
    return next((fault for fault, present in faults.items() if present), None)


def authority_of(endpoint: Endpoint) -> bytes:
    if endpoint.certificate_authority:
        return Path(endpoint.certificate_authority).read_bytes()
    return base64.b64decode(endpoint.certificate_authority_data)


def _fingerprint(authority: bytes) -> str:
    first = authority.partition(b"-----END")[0]
    return hashlib.sha256(b"".join(first.split())).hexdigest()[:16]

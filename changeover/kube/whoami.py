"""The name by which Kubernetes knows the user. It is kept for an hour, since signing in can take a second."""

import time
from contextlib import suppress

import platformdirs

from changeover.api.errors import Refused
from changeover.kube import identity
from changeover.kube.kubeconfig import Cluster

KEEP_SECONDS = 3600


async def kubernetes_user(cluster: Cluster) -> str:
    """Empty if Kubernetes cannot be asked, as by someone who can reach only Temporal."""
    kept = platformdirs.user_cache_path("changeover") / "users" / identity.digest(cluster)
    with suppress(OSError):
        if time.time() - kept.stat().st_mtime < KEEP_SECONDS:
            return kept.read_text()
    user = await _ask(cluster)
    with suppress(OSError):
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_text(user)
    return user


async def _ask(cluster: Cluster) -> str:
    from changeover.kube.client import ApiError, Call, Kube  # slow to import, and seldom needed

    try:
        async with Kube(cluster) as kube:
            reply = await kube.read(Call("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", {}, timeout=3))
    except ApiError, Refused:
        return ""
    return str(reply.json()["status"]["userInfo"]["username"])[:1000]

"""Credentials for a cluster. This is the only module that imports `kubernetes`."""

import ssl
from typing import NamedTuple
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from changeover import kubeconfig
from changeover.errors import Refused


class Login(NamedTuple):
    host: str
    headers: dict[str, str]
    tls: ssl.SSLContext
    server_name: str | None
    proxy: str | None


def load_library() -> None:
    """Takes half a second, which a caller that is waiting for something else may as well spend now."""
    import kubernetes.aio.config  # noqa: F401


async def log_in(cluster: kubeconfig.Cluster) -> Login:
    """Reads the credentials afresh, running any exec plugin, and only ever for the same server."""
    # Imported here because most commands never get this far.
    from kubernetes.aio import client, config
    from kubernetes.aio.client.rest import RESTClientObject

    settings = client.Configuration()
    try:
        if not cluster.files:
            config.load_incluster_config(settings)
        else:
            await config.load_kube_config(cluster.files, cluster.context, settings, persist_config=False)
            if settings.host != cluster.server.rstrip("/"):
                raise Refused(f"context {cluster.context} no longer points at {cluster.server}")
        tls = RESTClientObject(settings).ssl_context
    except (config.ConfigException, OSError) as error:
        raise Refused(f"cannot load the credentials for {cluster.server}: {error}") from None
    token = settings.api_key.get("BearerToken")
    headers = {"Authorization": token.strip()} if token else {}
    # Looked up here, since aiohttp would do it in a thread for every request.
    server = urlsplit(settings.host)
    proxy = settings.proxy or (None if proxy_bypass(server.netloc) else getproxies().get(server.scheme))
    return Login(settings.host, headers, tls, settings.tls_server_name, proxy)

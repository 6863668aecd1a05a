"""Credentials for a cluster. This is the only module that imports `kubernetes`."""

import base64
import ssl
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import aiohttp
from yarl import URL

from changeover.api.errors import Refused
from changeover.kube import exec_plugin, kubeconfig
from changeover.kube.kubeconfig_file import Impersonation
from changeover.kube.proxy import proxy_for
from changeover.objects import Obj


class Login(NamedTuple):
    host: str
    headers: list[tuple[str, str]]
    """A name can occur more than once."""
    tls: ssl.SSLContext
    server_name: str | None
    proxy: str | None


def load_library() -> None:
    """Takes half a second, which a caller that is waiting for something else may as well spend now."""
    import kubernetes.aio.config  # noqa: F401


async def log_in(cluster: kubeconfig.Cluster) -> Login:
    """Runs any exec plugin, and reads any token or certificate file afresh."""
    # Imported here because most commands never get this far.
    from kubernetes.aio import client, config
    from kubernetes.aio.client.rest import RESTClientObject

    settings = client.Configuration()
    # Unlike kubectl, Python rejects an authority that lacks key identifiers, as those of older clusters do.
    settings.disable_strict_ssl_verification = True
    try:
        if cluster.files:
            await config.load_kube_config_from_dict(await _single_context(cluster), client_configuration=settings)
        else:
            config.load_incluster_config(settings)
        tls, server = RESTClientObject(settings).ssl_context, URL(settings.host)
    except (config.ConfigException, aiohttp.ClientError, OSError, ValueError) as error:
        raise Refused(f"cannot load the credentials for {cluster.server}: {error}") from None
    headers = _impersonation(cluster.credentials)
    if token := settings.api_key.get("BearerToken"):
        headers.append(("Authorization", token.strip()))
    if not all(value.isprintable() for _, value in headers):
        raise Refused(f"the credentials for {cluster.server} have a line break or a control character in them")
    # Looked up here, since aiohttp would do it in a thread for every request.
    proxy = proxy_for(server, cluster.endpoint.proxy_url)
    return Login(settings.host, headers, tls, settings.tls_server_name, proxy)


async def _single_context(cluster: kubeconfig.Cluster) -> Obj:
    """A kubeconfig that leaves the library nothing to choose, since it would not choose as kubectl does."""
    return {
        "current-context": "only",
        "contexts": [{"name": "only", "context": {"cluster": "only", "user": "only"}}],
        "clusters": [{"name": "only", "cluster": cluster.endpoint.model_dump(exclude_defaults=True)}],
        "users": [{"name": "only", "user": await _credentials(cluster)}],
    }


async def _credentials(cluster: kubeconfig.Cluster) -> Obj:
    user = cluster.credentials
    if not cluster.server.startswith("https://"):  # kubectl sends none in the clear
        return {}
    if user.plugin:
        given = await exec_plugin.run(user.plugin, cluster.endpoint)
        pair = {"client-certificate-data": given.certificate, "client-key-data": given.key}
        return {"token": given.token} | {k: base64.b64encode(pem.encode()).decode() for k, pem in pair.items() if pem}
    if user.auth_provider and user.auth_provider.name != "oidc":
        raise Refused(f"the auth-provider {user.auth_provider.name} is not supported: use its exec plugin")
    fields = user.model_dump(exclude_defaults=True, exclude={"exec", "token_file"})
    if user.token_file:
        fields["token"] = Path(user.token_file).read_text().strip()
    if "token" in fields:
        fields.pop("auth-provider", None)
    return fields


def _impersonation(user: Impersonation) -> list[tuple[str, str]]:
    headers = [("Impersonate-User", user.as_user)] if user.as_user else []
    headers += [("Impersonate-Uid", user.as_uid)] if user.as_uid else []
    headers += [("Impersonate-Group", group) for group in user.as_groups]
    for key, values in user.as_user_extra.items():
        headers += [(f"Impersonate-Extra-{quote(key, safe='')}", value) for value in values]
    return headers

"""Which proxy leads to the API server, by kubectl's rules. Python's own know no CIDR, and prefer lower case."""

import os
from contextlib import suppress
from ipaddress import ip_address, ip_network

from yarl import URL

from changeover.api.errors import Refused


def proxy_for(server: URL, proxy_url: str = "") -> str | None:
    """`proxy_url` is the kubeconfig's, to which NO_PROXY does not apply."""
    proxy = proxy_url or (None if _is_direct(server) else _variable(f"{server.scheme}_proxy"))
    if not proxy:
        return None
    if "://" not in proxy:
        return f"http://{proxy}"
    if (scheme := proxy.partition("://")[0].lower()) not in ("http", "https"):
        # The rest of the URL may hold a password.
        raise Refused(f"a {scheme} proxy is not supported: use an HTTP proxy, or forward a port to {server.host}")
    return proxy


def _variable(name: str) -> str:
    return os.environ.get(name.upper()) or os.environ.get(name, "")


def _is_direct(server: URL) -> bool:
    rules = [rule.strip().lower() for rule in _variable("no_proxy").split(",")]
    return any(_matches(rule, server) for rule in ["localhost", "127.0.0.0/8", "::1", *rules] if rule)


def _matches(rule: str, server: URL) -> bool:
    host = server.raw_host or ""
    if rule == "*":
        return True
    with suppress(ValueError):
        network = ip_network(rule, strict=False)
        return ip_address(host) in network
    name, _, port = rule.rpartition(":") if ":" in rule else (rule, "", "")
    if port and port != str(server.port):
        return False
    name = name.strip("[]").removeprefix("*")
    return host.endswith(name) if name.startswith(".") else host == name or host.endswith(f".{name}")

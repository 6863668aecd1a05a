"""Keeps a manifest's secrets out of messages that servers and applications wrote."""

import re
from contextlib import suppress
from typing import Any

from changeover import manifests
from changeover.api.errors import Refused
from changeover.objects import walk

_PRIVATE = (
    "value",
    "env_vars",
    "args",
    "command",
    "entrypoint",
    "user_config",
    "rayStartParams",
    "stringData",
)
_EMBEDDED = ("serveConfigV2", "runtimeEnvYAML")
_URL_SECRETS = re.compile(r"(?<=://)[^/@\s]+(?=@)|(?<=\?)[\w-]+=[^\s'\"]+")
"""A URL's user and password, and its query, which may be a signature."""
LONGEST = 600


def _private(value: Any) -> list[Any]:
    found = []
    for node in (node for node in walk(value) if isinstance(node, dict)):
        found += [node.get(key) for key in (*_PRIVATE, *_EMBEDDED)]
        for key in (key for key in _EMBEDDED if isinstance(node.get(key), str)):
            with suppress(Refused):
                found += _private(manifests.documents(node[key], key))
    return found


def redact(text: str, *sources: Any) -> str:
    """Takes out every variable's value and every argument that the sources hold, and cuts the rest short."""
    secrets = {value for value in walk(_private(list(sources))) if isinstance(value, str) and len(value) >= 6}
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    text = _URL_SECRETS.sub("***", text)
    return text if len(text) <= LONGEST else f"{text[: LONGEST // 2]} ... {text[-LONGEST // 2 :]}"

"""Tells apart the identities that kubeconfigs stand for, without asking a server and without keeping a secret."""

import hashlib
import json
import os
import re
from contextlib import suppress
from pathlib import Path

from changeover.kube.kubeconfig import Cluster

# Any variable can decide who an exec plugin signs in as. These only differ from one terminal or folder to the next.
_INCIDENTAL = re.compile(
    r"_|PWD|OLDPWD|SHLVL|PS\d|COLUMNS|LINES|LANG|COLORTERM|NO_COLOR|LS_COLORS|GPG_TTY|STY|WINDOW|WINDOWID|TERM|TMUX"
    r"|SSH_(TTY|CLIENT|CONNECTION)"
    r"|(CHANGEOVER|LC|TERM|TMUX|ITERM|KITTY|KONSOLE|WEZTERM|GNOME_TERMINAL|VSCODE|WT|XDG_SESSION)_.*"
)


def digest(cluster: Cluster) -> str:
    """Differs whenever the identity may differ. One identity can have several, as when its token is replaced."""
    user = cluster.credentials
    parts = [*map(str, cluster.files), cluster.endpoint.model_dump_json(), user.model_dump_json()]
    for path in filter(None, (user.token_file, user.client_certificate)):
        with suppress(OSError):  # logging in will report it
            parts.append(Path(path).read_bytes().hex())
    if user.plugin:
        parts += sorted(f"{name}={value}" for name, value in os.environ.items() if not _INCIDENTAL.fullmatch(name))
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]

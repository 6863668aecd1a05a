"""Suspend, resume, restart and roll out Ray and Kubeflow workloads without losing work."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from changeover.api.client import Changeover as Changeover
    from changeover.api.client import Handle as Handle
    from changeover.api.errors import Failed as Failed
    from changeover.api.errors import Refused as Refused
    from changeover.api.requests import Evacuate as Evacuate
    from changeover.api.requests import Fleet as Fleet
    from changeover.api.requests import Restart as Restart
    from changeover.api.requests import Resume as Resume
    from changeover.api.requests import Rollout as Rollout
    from changeover.api.requests import Suspend as Suspend
    from changeover.api.results import FleetResult as FleetResult
    from changeover.api.results import Result as Result
    from changeover.worker.plugin import ChangeoverPlugin as ChangeoverPlugin
    from changeover.workflows.child import run_child as run_child

# Loaded on first use, so that `changeover --help` does not wait for Temporal and pydantic.
_HOMES = {
    "Changeover": "api.client",
    "Handle": "api.client",
    "Failed": "api.errors",
    "Refused": "api.errors",
    "Evacuate": "api.requests",
    "Fleet": "api.requests",
    "Restart": "api.requests",
    "Resume": "api.requests",
    "Rollout": "api.requests",
    "Suspend": "api.requests",
    "FleetResult": "api.results",
    "Result": "api.results",
    "ChangeoverPlugin": "worker.plugin",
    "run_child": "workflows.child",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'changeover' has no attribute {name!r}")
    return getattr(import_module(f"changeover.{_HOMES[name]}"), name)

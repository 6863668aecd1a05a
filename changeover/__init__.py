"""Suspend, resume, restart and roll out Ray and Kubeflow workloads without losing work."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from changeover.client import Changeover as Changeover
    from changeover.client import Handle as Handle
    from changeover.errors import Failed as Failed
    from changeover.errors import Refused as Refused
    from changeover.requests import Fleet as Fleet
    from changeover.requests import Restart as Restart
    from changeover.requests import Resume as Resume
    from changeover.requests import Rollout as Rollout
    from changeover.requests import Suspend as Suspend
    from changeover.results import FleetResult as FleetResult
    from changeover.results import Result as Result
    from changeover.worker.plugin import ChangeoverPlugin as ChangeoverPlugin
    from changeover.workflows.child import run_child as run_child

# Loaded on first use, so that `changeover --help` does not wait for Temporal and pydantic.
_HOMES = {
    "Changeover": "client",
    "Handle": "client",
    "Failed": "errors",
    "Refused": "errors",
    "Fleet": "requests",
    "Restart": "requests",
    "Resume": "requests",
    "Rollout": "requests",
    "Suspend": "requests",
    "FleetResult": "results",
    "Result": "results",
    "ChangeoverPlugin": "worker.plugin",
    "run_child": "workflows.child",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'changeover' has no attribute {name!r}")
    return getattr(import_module(f"changeover.{_HOMES[name]}"), name)

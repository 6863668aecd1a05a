"""Chooses which replicas Serve stops when a deployment is made smaller. Its API lets nobody name them."""

from __future__ import annotations

from typing import Any

import ray


def prefer_to_stop_on(nodes: list[str]) -> None:
    """With no nodes, Serve chooses as it always does."""
    controller = ray.get_actor("SERVE_CONTROLLER_ACTOR", "serve")
    ray.get(controller.__ray_call__.remote(_prefer, nodes), timeout=5)


def _prefer(controller: Any, nodes: list[str]) -> None:
    scheduler = controller.deployment_state_manager._deployment_scheduler
    as_usual, running = type(scheduler)._get_replicas_to_stop, scheduler._running_replicas

    def choose(deployment: Any, number: int, *args: Any, **options: Any) -> set[Any]:
        usual = as_usual(scheduler, deployment, number, *args, **options)
        not_started = [replica for replica in usual if replica not in running[deployment]]
        leaving = [replica for replica, node in running[deployment].items() if node in nodes]
        return set(list(dict.fromkeys([*not_started, *leaving, *usual]))[:number])

    vars(scheduler).pop("_get_replicas_to_stop", None)
    if nodes:
        scheduler._get_replicas_to_stop = choose

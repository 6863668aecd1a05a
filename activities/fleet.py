"""The steps of a fleet and of an evacuation that are not an operation on one object."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from pydantic import model_validator
from temporalio import activity
from temporalio.exceptions import ApplicationError

from changeover.api.errors import Refused
from changeover.api.requests import Evacuate, Fleet
from changeover.api.results import Data, Member
from changeover.kube import nodes
from changeover.kube.client import Kube, in_batches
from changeover.planner import members
from changeover.planner.evacuation import Evacuation, plan_evacuation

PAGE = 3000
"""So many members fit in one of Temporal's payloads, whatever their names."""


class Page(Data):
    members: list[Member] = []
    later: list[str] = []
    """The UIDs of the fleet's other objects."""

    @model_validator(mode="before")
    @classmethod
    def _from_list(cls, value: Any) -> Any:
        """Histories from before release 0.2.0 hold a bare list of members."""
        return {"members": value} if isinstance(value, list) else value


class Cordons(Data):
    nodes: list[str]
    evacuation: str
    uncordon: bool = False


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except Refused as error:
        raise ApplicationError(str(error), type="Refused", non_retryable=True) from None


class FleetActivities:
    def __init__(self, kube: Kube) -> None:
        self._kube = kube

    def all(self) -> list[Callable[..., Any]]:
        return [self.select, self.plan_evacuation, self.cordon, self.end_cordons]

    @activity.defn(name="changeover.select")
    async def select(self, request: Fleet) -> Page:
        with _refusals():
            found = await members.select(self._kube, request)
        return Page(members=found[:PAGE], later=[member.uid for member in found[PAGE:]])

    @activity.defn(name="changeover.plan_evacuation")
    async def plan_evacuation(self, request: Evacuate) -> Evacuation:
        with _refusals():
            return await plan_evacuation(self._kube, request)

    @activity.defn(name="changeover.cordon")
    async def cordon(self, order: Cordons) -> None:
        with _refusals(), nodes.explaining_denials():
            await in_batches(nodes.cordon(self._kube, node, order.evacuation) for node in order.nodes)

    @activity.defn(name="changeover.end_cordons")
    async def end_cordons(self, order: Cordons) -> None:
        with _refusals(), nodes.explaining_denials():
            ends = (
                nodes.end_cordon(self._kube, node, order.evacuation, uncordon=order.uncordon) for node in order.nodes
            )
            await in_batches(ends)

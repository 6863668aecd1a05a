"""Finding a fleet's objects."""

from pydantic import RootModel
from temporalio import activity
from temporalio.exceptions import ApplicationError

from changeover.api.errors import Refused
from changeover.api.requests import Fleet
from changeover.api.results import Data, Member
from changeover.kube.client import Kube
from changeover.planner import members


class Members(RootModel[list[Member]], Data):
    pass


class FleetActivities:
    def __init__(self, kube: Kube) -> None:
        self._kube = kube

    @activity.defn(name="changeover.select")
    async def select(self, request: Fleet) -> Members:
        try:
            return Members(await members.select(self._kube, request))
        except Refused as error:
            raise ApplicationError(str(error), type="Refused", non_retryable=True) from None

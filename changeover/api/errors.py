"""The ways in which an operation ends badly."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from changeover.api.results import Result


class Unsuccessful(Exception):
    result: Result | None = None
    """What the operation had seen by then, if it ran."""


class Refused(Unsuccessful):
    """The request cannot work, and nothing was changed."""


class Failed(Unsuccessful):
    """The operation began and did not reach its goal. The message says what state it left."""


class Superseded(Failed):
    """Someone else has changed the spec. We do not fight."""

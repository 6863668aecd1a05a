"""Keeps one broken object or namespace from stopping the work on the others."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from changeover.api.errors import Unsuccessful
from changeover.api.results import Data
from changeover.kube.client import ApiError

log = logging.getLogger(__name__)


class Problem(Data):
    namespace: str
    """Empty for the whole cluster."""
    object: str
    """Empty if the namespace itself cannot be served."""
    reason: str

    def __str__(self) -> str:
        scope = f"namespace {self.namespace}" if self.namespace else "all namespaces"
        return f"{self.object} in {scope}: {self.reason}" if self.object else f"{scope}: {self.reason}"


Report = Callable[[Problem], None]


@contextmanager
def isolated(report: Report, namespace: str, obj: str = "") -> Iterator[None]:
    """Reports whatever goes wrong inside, and carries on after it."""
    try:
        yield
    except (ApiError, Unsuccessful) as error:
        report(Problem(namespace=namespace, object=obj, reason=str(error)))
    except Exception as error:  # its text has not been redacted, and may quote a manifest
        log.debug("unexpected error", exc_info=True)
        report(Problem(namespace=namespace, object=obj, reason=f"unexpected {type(error).__name__}"))

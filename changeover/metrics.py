"""What the worker tells Prometheus."""

from itertools import product

from prometheus_client import Counter, Gauge, Histogram

from changeover.api.requests import REQUESTS
from changeover.api.results import Result
from changeover.kinds import KINDS

OPERATIONS = Counter("changeover_operations", "Operations that ended", ["kind", "operation", "outcome"])
STEP_SECONDS = Histogram(
    "changeover_step_seconds", "Time per step", ["step"], buckets=(0.05, 0.25, 1, 5, 30, 120, 600, 3600)
)
OLDEST_HOLD = Gauge("changeover_oldest_hold_seconds", "Age of the oldest operation that has an object's lock")
# Prometheus keeps the label `namespace` for the worker's own.
LOOP_PROBLEMS = Gauge(
    "changeover_loop_problems", "Namespaces and objects that a loop cannot serve", ["loop", "watched_namespace"]
)
API_REQUESTS = Counter("changeover_api_requests", "Calls to the API server, its pod proxy included", ["method"])
FORCED_DRAINS = Counter("changeover_forced_drains", "Drains that reached their deadline")
CUT_CHECKPOINTS = Counter("changeover_cut_checkpoints", "Jobs that were still saving at their deadline")

# A series that appears with the value 1 shows no increase, and the first failure would raise no alert.
for _kind, _operation in product(KINDS, REQUESTS):
    OPERATIONS.labels(_kind, _operation, "failed")


def count_outcome(result: Result) -> None:
    OPERATIONS.labels(result.target.partition("/")[0], result.operation, result.outcome).inc()
    if stopped := result.stopped:
        FORCED_DRAINS.inc(bool(stopped.drained and stopped.drained.forced))
        CUT_CHECKPOINTS.inc(sum(saved.outcome == "cut" for saved in stopped.saved))

"""Calls an operation from another workflow."""

from typing import Any

from temporalio import workflow
from temporalio.exceptions import ApplicationError, ChildWorkflowError

with workflow.unsafe.imports_passed_through():
    from changeover.api.requests import ObjectRequest
    from changeover.api.results import Result


async def run_child(request: ObjectRequest, **options: Any) -> Result:
    """Runs an operation as a child workflow, and raises ChildWorkflowError if it is refused or fails.

    The child outlives its parent, and a cancel reaches it only as far as it can still be honoured. `options` go to
    `workflow.execute_child_workflow`.
    """
    if any(getattr(request, field, None) for field in request.private):
        raise ApplicationError("private fields do not belong in history; name a Secret in `staged`", type="Refused")
    defaults: dict[str, Any] = {
        "id": f"{request.namespace}/{request.target}/{request.action}-{workflow.uuid4().hex[:12]}",
        "static_summary": f"{request.action} {request.target} in {request.namespace}",
        "parent_close_policy": workflow.ParentClosePolicy.ABANDON,
    }
    value = await workflow.execute_child_workflow(request.action.title(), request.json_value(), **defaults | options)
    return Result.model_validate(value)


def why(error: ChildWorkflowError) -> tuple[str, str]:
    """The outcome and summary of a child that did not succeed."""
    cause = error.cause
    if isinstance(cause, ApplicationError) and cause.details:
        return cause.details[0]["outcome"], cause.details[0]["summary"]
    return "failed", str(cause)

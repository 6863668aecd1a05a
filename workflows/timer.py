"""The timer of `suspend --for` and `--until`. The lock says which timer stands, so a stale one does nothing."""

from datetime import timedelta

from temporalio import workflow
from temporalio.exceptions import ChildWorkflowError

from changeover.workflows.child import run_child, why
from changeover.workflows.operation import OperationWorkflow

with workflow.unsafe.imports_passed_through():
    from changeover.api import requests
    from changeover.api.results import Result

RETRIES = 12
RETRY_AFTER = timedelta(minutes=5)
"""A resume is also refused when Kubernetes cannot be reached, and nobody is there to ask again."""


@workflow.defn(name="Timer")
class Timer:
    @workflow.run
    async def run(self, request: requests.Timer) -> Result:
        await workflow.sleep(max(request.until - workflow.now(), timedelta(milliseconds=1)), summary="Wait to resume")
        fields = request.model_dump(exclude={"until"}, exclude_defaults=True)
        resume = requests.Resume(**fields, timer=workflow.info().workflow_id)
        for _ in range(RETRIES):
            try:
                return await run_child(resume)
            except ChildWorkflowError as error:
                if why(error)[0] != "refused":
                    raise
            await workflow.sleep(RETRY_AFTER, summary="Wait to ask again")
        return await run_child(resume)


async def start_timer(op: OperationWorkflow, *, will_stop: bool) -> None:
    """Before the commit point, so that no suspend can end without its timer."""
    asked, subject = op.requester.suspension, op.operation
    if not (asked and asked.timer and asked.until):
        return
    where = {"target": subject.target, "namespace": subject.namespace, "uid": subject.uid}
    timer = requests.Timer(**where, by=f"timer set by {asked.by or 'someone'}"[:1000], until=asked.until)
    await op.try_to(
        workflow.start_child_workflow(
            "Timer",
            timer.json_value(),
            id=asked.timer,
            static_summary=f"resume {subject.target} in {subject.namespace} later",
            parent_close_policy=workflow.ParentClosePolicy.ABANDON,
        )
    )
    if will_stop or op.requester.replaces == "any":
        op.result.resumes_at = asked.until

"""Refuses a run that was given no input, or too many. Temporal converts input only if its count is right."""

from typing import Any, get_type_hints

from temporalio import worker

from changeover.execution.conversion import parse_request


class InputCheck(worker.Interceptor):
    def workflow_interceptor_class(
        self, input: worker.WorkflowInterceptorClassInput
    ) -> type[worker.WorkflowInboundInterceptor]:
        return _Inbound


class _Inbound(worker.WorkflowInboundInterceptor):
    async def execute_workflow(self, input: worker.ExecuteWorkflowInput) -> Any:
        if input.type.__module__.startswith("changeover.workflows."):
            model = next(iter(get_type_hints(input.run_fn).values()))
            if not (input.args and isinstance(input.args[0], model)):
                input.args = [parse_request(model, input.args[0] if len(input.args) == 1 else None)]
        return await super().execute_workflow(input)

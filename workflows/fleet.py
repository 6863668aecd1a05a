"""Many objects, each through its own operation."""

from temporalio import workflow

from changeover.workflows.many import ManyObjects, ask

with workflow.unsafe.imports_passed_through():
    from changeover.activities.fleet import FleetActivities
    from changeover.api import requests
    from changeover.api.results import FleetResult, Member

NOTHING_YET = FleetResult(operation="")
PER_RUN = 250
"""Children per run. Each costs about ten events, so this keeps a history well under Temporal's limits."""


@workflow.defn(name="Fleet")
class Fleet(ManyObjects):
    superseded_at: str | None = None

    @workflow.run
    async def run(self, request: requests.Fleet, so_far: FleetResult = NOTHING_YET) -> FleetResult:
        """`so_far` is for the later runs of a large fleet."""
        if request.resume_after:  # so that they all resume together
            request.until, request.resume_after = request.ends(workflow.info().workflow_start_time), None
        self.request, continued = request, bool(workflow.info().continued_run_id and so_far.operation)
        if continued:
            self.result = so_far
        else:
            members = await ask(FleetActivities.select, request, "Find the objects")
            self.result = FleetResult(operation=request.operation, members=members.root)
        pending = [member for member in self.result.members if member.outcome == "pending"]
        canaries = 0 if continued else min(self.request.canary, PER_RUN)
        await self.work(pending[:canaries], request.concurrency, budget=0)
        await self.work(pending[canaries:PER_RUN], request.concurrency, request.max_failures)
        if pending[PER_RUN:] and not self.result.halted:
            workflow.continue_as_new(args=[request.model_copy(update={"only": None}), self.result])
        return self.finished()

    def request_for(self, member: Member) -> requests.ObjectRequest:
        return self.request.member(member.target, member.namespace, member.uid)

    def why_halt(self, budget: int | None) -> str | None:
        if self.superseded_at:
            return f"superseded at {self.superseded_at}"
        failures, forced = self.result.failures, self.result.count("forced")
        if forced and not workflow.patched("forced-is-a-failure"):
            failures -= forced
        is_over = budget is not None and failures > budget
        return f"{failures} failed or lost work, and the budget was {budget}" if is_over else None

    @workflow.signal
    def supersede(self, due: str) -> None:
        """A later firing of its schedule has begun, so it starts nothing new."""
        self.superseded_at = due

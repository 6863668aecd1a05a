"""Many objects, each through its own operation."""

from collections import Counter

from temporalio import workflow

from changeover.workflows.many import ManyObjects, ask

with workflow.unsafe.imports_passed_through():
    from changeover.activities.fleet import PAGE, FleetActivities
    from changeover.api import requests
    from changeover.api.results import FleetResult, Member

NOTHING_YET = FleetResult(operation="")
PER_RUN = 250
"""Children per run. Each costs about ten events, so this keeps a history well under Temporal's limits."""
UNEVENTFUL = ("done", "unchanged", "skipped", "not started")
MOST_EVENTFUL = 500


@workflow.defn(name="Fleet")
class Fleet(ManyObjects):
    superseded_at: str | None = None

    @workflow.run
    async def run(self, request: requests.Fleet, so_far: FleetResult = NOTHING_YET) -> FleetResult:
        """`so_far` is for the later runs of a large fleet."""
        if request.resume_after:  # so that they all resume together
            request.until, request.resume_after = request.ends(workflow.info().workflow_start_time), None
        self.request, continued = request, bool(workflow.info().continued_run_id and so_far.operation)
        self.result = so_far if continued else FleetResult(operation=request.operation)
        if not continued or not any(member.outcome == "pending" for member in self.result.members):
            await self.find_next_page()
        pending = [member for member in self.result.members if member.outcome == "pending"]
        canaries = 0 if continued else min(self.request.canary, PER_RUN)
        await self.work(pending[:canaries], request.concurrency, budget=0)
        await self.work(pending[canaries:PER_RUN], request.concurrency, request.max_failures)
        if self.result.count("pending") and not self.result.halted:
            workflow.continue_as_new(args=[request, self.result])
        return self.finished()

    async def find_next_page(self) -> None:
        """A large fleet is taken a page at a time. `request.only` has the UIDs of those that come later."""
        page = await ask(FleetActivities.select, self.request, "Find the objects")
        self.unlist_uneventful()
        self.result.members += page.members
        self.result.unlisted.pop("pending", None)
        self.result.unlisted |= {"pending": len(page.later)} if page.later else {}
        self.request.only = page.later or None

    def unlist_uneventful(self) -> None:
        """From now on they are only counted, which keeps the result small enough for Temporal."""
        tally = self.result.tally()
        self.result.members = [member for member in self.result.members if member.outcome not in UNEVENTFUL]
        del self.result.members[MOST_EVENTFUL:]
        self.result.unlisted = dict(tally - Counter(member.outcome for member in self.result.members))

    def finished(self) -> FleetResult:
        super().finished()
        if "pending" in self.result.unlisted:
            self.result.unlisted["not started"] = self.result.unlisted.pop("pending")
        if self.result.tally().total() > PAGE:
            self.unlist_uneventful()
        return self.result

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

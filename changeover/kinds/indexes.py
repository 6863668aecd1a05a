"""The finished indexes of a JobSet that has not completed.

The Job controller never runs a finished index again. That is right for independent shards, but the ranks of a
distributed job would wait for the missing one for ever. The only way to run it again is to replace its Job.
"""

from typing import Literal, NamedTuple

from changeover import names
from changeover.api.errors import Refused
from changeover.kinds.base import Snapshot
from changeover.objects import Obj, annotation, dig, is_true, label, ref
from changeover.words import count, some

REPLICATED_JOB = "jobset.sigs.k8s.io/replicatedjob-name"
_STEP = "trainer.kubeflow.org/trainjob-ancestor-step"

Choice = Literal["rerun", "keep"]


class Finished(NamedTuple):
    """A Job with finished indexes."""

    job: Obj
    choice: Choice | None
    """None if only the owner can tell whether they are ranks or shards."""


def finished(s: Snapshot) -> list[Finished]:
    """Leaves out the completed Jobs that others start after, such as initializers."""
    if not (jobset := s.one("JobSet")):
        return []
    replicated = jobset["spec"].get("replicatedJobs", [])
    first = {on["name"] for job in replicated for on in job.get("dependsOn", []) if on["status"] == "Complete"}
    first |= {job["name"] for job in replicated if label(job["template"], _STEP).endswith("-initializer")}
    return [
        Finished(job, _choice(s.target, job))
        for job in s.all("Job")
        if dig(job, "status", "succeeded") and not (is_true(job, "Complete") and label(job, REPLICATED_JOB) in first)
    ]


def _choice(target: Obj, job: Obj) -> Choice | None:
    if given := annotation(target, names.FINISHED_INDEXES):
        return "rerun" if given == "rerun" else "keep" if given == "keep" else None
    spec = job["spec"]
    # Ranks have an index each, and all run at once.
    if spec.get("completionMode") != "Indexed" or spec["parallelism"] < spec["completions"]:
        return "keep"
    return "rerun" if target["kind"] == "TrainJob" else None


def _named(listed: list[Finished]) -> str:
    def one(job: Obj) -> str:
        if not (done := dig(job, "status", "completedIndexes")):
            return f"{count(job['status']['succeeded'], 'pod')} of {ref(job)}"
        shown = done if len(done) <= 60 else done[:60].rpartition(",")[0] + ",..."
        return f"{'index' if done.isdigit() else 'indexes'} {shown} of {ref(job)}"

    return some(one(each.job) for each in listed)


def _question(unknown: list[Finished]) -> str:
    return (
        f"{_named(unknown)} finished, and any rank that needs it would wait for ever; before it can start again, "
        f"annotate it {names.FINISHED_INDEXES}=rerun (ranks: all run again) or =keep (independent shards)"
    )


def notes(listed: list[Finished]) -> list[str]:
    """What the next start will do with them."""
    rerun, kept, unknown = ([each for each in listed if each.choice == c] for c in ("rerun", "keep", None))
    found = [_question(unknown)] if unknown else []
    found += [f"{_named(rerun)} finished, and will run again with the others"] if rerun else []
    return found + ([f"{_named(kept)} finished, and will not run again"] if kept else [])


def decided(listed: list[Finished], default: Choice | None = None) -> list[Finished]:
    """Refuses if a choice is missing and has no default."""
    listed = [Finished(job, choice or default) for job, choice in listed]
    if unknown := [each for each in listed if not each.choice]:
        raise Refused(_question(unknown))
    return listed


def after_failure(s: Snapshot) -> list[Finished]:
    """In a failed JobSet, a Job that has not completed can only be replaced, finished indexes and all."""
    listed = finished(s)
    complete = [each for each in listed if is_true(each.job, "Complete")]
    partial = [each for each in listed if not is_true(each.job, "Complete")]
    if shards := [each for each in partial if each.choice == "keep"]:
        raise Refused(
            f"{_named(shards)} finished, and a failed Job can only be run again from its first index; "
            f"to allow that, annotate it {names.FINISHED_INDEXES}=rerun"
        )
    mistyped = annotation(s.target, names.FINISHED_INDEXES)
    return decided(complete) + decided(partial, None if mistyped else "rerun")

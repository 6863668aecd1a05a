"""Refusals that every operation shares."""

from collections.abc import Iterator
from typing import NamedTuple

from changeover import names
from changeover.api.errors import Refused
from changeover.kinds import Snapshot, kind_of, kueue, owner
from changeover.kinds.base import Revivable
from changeover.objects import Obj, annotation, deleting, dig, managers, ref


class _GitTool(NamedTuple):
    undoes: str
    """When it puts a field back."""
    rule: str


_GIT_TOOLS = {
    "argocd": _GitTool(
        "at once if self-heal is on, and otherwise at its next sync",
        "In the Argo CD Application, add ignoreDifferences with jsonPointers [{pointers}] and the sync option "
        "RespectIgnoreDifferences=true",
    ),
    "kustomize-controller": _GitTool(
        "at its next reconciliation",
        "In the Kustomization (kustomize-controller 1.9 or later), add ignore with paths [{pointers}]",
    ),
    "helm-controller": _GitTool(
        "at its next reconciliation if drift detection is on, and otherwise at the release's next upgrade",
        "Leave {pointers} out of the chart, since an upgrade takes no notice of driftDetection.ignore",
    ),
}
"""By the start of its name as a field manager."""


def check_unfinished(s: Snapshot) -> None:
    state = kind_of(s.target["kind"]).state(s)
    if state == "failed" and not isinstance(kind_of(s.target["kind"]), Revivable):
        raise Refused("it has failed, and Kubernetes never runs a failed Job again; create a new one")
    if state == "failed":
        raise Refused(f"it has failed; to run it again, use `changeover restart {owner(s.target) or ref(s.target)}`")
    if state == "finished":
        raise Refused("it has finished, and nothing revives a finished job")


def check_target(s: Snapshot) -> None:
    if deleting(s.target):
        raise Refused("it is being deleted")
    if parent := owner(s.target):
        raise Refused(f"it belongs to {parent}; act on that instead")
    kueue.check(s, failed=kind_of(s.target["kind"]).state(s) == "failed")
    if (manager := dig(s.target, "spec", "managedBy")) and manager != kind_of(s.target["kind"]).managed_by:
        raise Refused(f"it is managed by {manager}, not by its stock operator")


def _git_tools(target: Obj) -> Iterator[tuple[str, _GitTool]]:
    """The field managers that apply its spec from Git, and have not been told to leave our changes alone."""
    flux = annotation(target, "kustomize.toolkit.fluxcd.io/ssa").lower() in ("ifnotpresent", "ignore")
    if flux or annotation(target, names.GIT_IGNORES).lower() == "true":
        return
    for manager in managers(target, "spec"):
        yield from ((manager, tool) for prefix, tool in _GIT_TOOLS.items() if manager.startswith(prefix))


def check_git(target: Obj, changes: Obj) -> None:
    """Argo CD or Flux would put back a field that they own, and half of our patch is worse than none."""
    fields = [field for field, value in changes.items() if target["spec"].get(field) != value]
    for manager, tool in _git_tools(target):
        if owned := [field for field in fields if manager in managers(target, "spec", field)]:
            pointers = ", ".join(f"/spec/{field}" for field in owned)
            raise Refused(
                f"{manager} owns {pointers}, and would undo this {tool.undoes}. {tool.rule.format(pointers=pointers)}; "
                f"then annotate the object {names.GIT_IGNORES}=true. Or make the change in Git, with {names.GUARD}=true"
            )


def notes_on_git(target: Obj, changes: Obj) -> list[str]:
    """Until Git is applied again, nothing shows a `suspend: false` that the operator has erased."""
    if not (kind_of(target["kind"]).erases_false_suspend and changes.get("suspend")) or "suspend" in target["spec"]:
        return []
    return [
        f"if its manifest in Git says `suspend: false`, {manager} will resume it {tool.undoes}; if not, the annotation "
        f"{names.GIT_IGNORES}=true ends this note"
        for manager, tool in _git_tools(target)
    ]

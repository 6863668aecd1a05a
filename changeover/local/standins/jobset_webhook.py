"""JobSet's validating webhook, as an admission policy.

`managedBy` and `replicatedJobs` are frozen. If the old or the new JobSet is suspended, the pods' labels, annotations
and placement may change. Unlike the webhook, the policy takes another spelling of a value for a change.
"""

import asyncio

from changeover.kube.client import ApiError, Call, Kube
from changeover.objects import Query, query, uid

_NAME = "jobset-webhook"
_API = "/apis/admissionregistration.k8s.io/v1"
# Each level of a replicated job, with the fields that are free there or are compared at a deeper level.
_EXEMPT = {
    "": ["template"],
    ".?template": ["spec"],
    ".?template.?spec": ["template"],
    ".?template.?spec.?template.?metadata": ["labels", "annotations"],
    ".?template.?spec.?template.?spec": ["nodeSelector", "tolerations", "schedulingGates"],
}


def _same_at(level: str, exempt: list[str]) -> str:
    """In CEL, for the replicated jobs `was` and `now`."""
    was, now = (f"{job}{level}.orValue({{}})" if level else job for job in ("was", "now"))
    kept = f"{was}.all(key, key in {exempt} || (key in {now} && {was}[key] == {now}[key]))"
    return f"{kept} && {now}.all(key, key in {exempt} || key in {was})"


async def install(kube: Kube) -> None:
    """The API server takes up to a second to load it: see `wait_until_enforced`."""
    same = " && ".join(_same_at(level, exempt) for level, exempt in _EXEMPT.items())
    variables = {
        "before": "oldObject.?spec.?replicatedJobs.orValue([])",
        "after": "object.?spec.?replicatedJobs.orValue([])",
        "suspended": "[oldObject, object].exists(jobset, jobset.?spec.?suspend.orValue(false))",
        "sameJobs": "variables.before.map(job, job.name) == variables.after.map(job, job.name)",
        "onlyPlaced": f"variables.before.all(was, variables.after.exists(now, was.name == now.name && {same}))",
    }
    placed = "variables.suspended && variables.sameJobs && variables.onlyPlaced"
    rules = {
        "replicatedJobs": f"variables.before == variables.after || ({placed})",
        "managedBy": "oldObject.?spec.?managedBy == object.?spec.?managedBy",
    }
    updates = {"apiGroups": ["jobset.x-k8s.io"], "apiVersions": ["*"], "resources": ["jobsets"]}
    policy = {
        "matchConstraints": {"resourceRules": [updates | {"operations": ["UPDATE"]}]},
        "variables": [{"name": name, "expression": value} for name, value in variables.items()],
        "validations": [{"expression": rule, "message": f"spec.{f}: field is immutable"} for f, rule in rules.items()],
    }
    binding = {"policyName": _NAME, "validationActions": ["Deny"]}
    for plural, spec in (("validatingadmissionpolicies", policy), ("validatingadmissionpolicybindings", binding)):
        await kube.write(Call("POST", f"{_API}/{plural}", {"metadata": {"name": _NAME}, "spec": spec}))


async def wait_until_enforced(kube: Kube) -> None:
    """A policy that has not been loaded allows everything."""
    # Applied, since the API server holds a POST back for 2 s while its kind is new.
    empty = {"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet", "metadata": {"name": _NAME}, "spec": {}}
    path, headers = await kube.path(Query("JobSet", "default", _NAME)), {"Content-Type": "application/apply-patch+yaml"}
    trial = (await kube.write(Call("PATCH", path, empty, {"fieldManager": _NAME}, headers))).json()
    for _ in range(1200):
        try:
            await kube.send_patch(trial, {"spec": {"managedBy": "example.com/other"}}, dry_run=True)
        except ApiError as error:
            if "field is immutable" not in str(error):
                raise
            await kube.delete(query(trial), uid(trial))
            return
        await asyncio.sleep(0.05)
    raise TimeoutError(f"the policy {_NAME} is not enforced")

"""doctor: a check of the cluster that only reads."""

from contextlib import suppress

import click

from changeover import names, permissions
from changeover.api.errors import Refused
from changeover.cli.options import Invocation, command
from changeover.kinds import Snapshot, pods, ray
from changeover.kube.client import ApiError, Call, Kube, in_batches
from changeover.kube.snapshot import snapshot
from changeover.lock import lease
from changeover.lock.findings import Finding, findings, lock_findings, waits
from changeover.lock.sweep import guard_is_done
from changeover.objects import Obj, Query, annotation, deleting, label, name, namespace, ref, uid
from changeover.planner.members import targets
from changeover.ray.dashboard import Ray

# Operator: its API group, and how the image of its Deployment ends.
_OPERATORS = {
    "KubeRay": ("ray.io", "kuberay/operator"),
    "Kubeflow Trainer": ("trainer.kubeflow.org", "/trainer-controller-manager"),
    "JobSet": ("jobset.x-k8s.io", "/jobset"),
    "Kueue": ("kueue.x-k8s.io", "/kueue"),
}


@command(click.Option(["-A", "--all-namespaces"], is_flag=True, help="Look in every namespace."))
async def doctor(call: Invocation, all_namespaces: bool) -> int:
    scope = "" if all_namespaces else call.namespace
    async with call.kube() as kube:
        checkup = _Checkup(kube, scope)
        await checkup.permissions()
        try:
            await checkup.objects()
        except ApiError as error:
            if error.status != 403 or not checkup.findings:  # a missing permission has been named already
                raise
        versions = await checkup.versions()
    lines = [f"{operator}: {version}" for operator, version in versions.items()]
    lines.append(f"Ray: {checkup.reached} of {checkup.heads} ready heads can be reached")
    lines += [f"under way: {wait}" for wait in checkup.waits]
    found = sorted(checkup.findings, key=lambda finding: (finding.namespace, finding.object))
    lines += [f"{f'{f.namespace}/{f.object}'.lstrip('/')}: {f.problem}\n  mend: {f.mend}" for f in found]
    report = {
        "operators": versions,
        "ray_heads": checkup.heads,
        "ray_heads_reached": checkup.reached,
        "waits": checkup.waits,
        "findings": found,
    }
    call.answer(report, "\n".join(lines if found else [*lines, "Nothing is stuck."]))
    return int(bool(found))


class _Checkup:
    def __init__(self, kube: Kube, scope: str) -> None:
        self.kube, self.scope = kube, scope
        self.findings: list[Finding] = []
        self.waits: list[str] = []
        self.heads = self.reached = 0
        self.kuberay = ""

    async def versions(self) -> dict[str, str]:
        images: list[str] = []
        with suppress(ApiError):  # few users may list every Deployment
            listed = await self.kube.list(Query("Deployment"))
            images = [c["image"] for d in listed for c in d["spec"]["template"]["spec"]["containers"]]
        tags = dict(image.partition("@")[0].rpartition(":")[::2] for image in images)
        groups, found = await self.kube.groups(), {}
        for operator, (group, ending) in _OPERATORS.items():
            version = next((tag for image, tag in tags.items() if image.endswith(ending)), "")
            version = version or (self.kuberay if group == "ray.io" else "") or "version unknown"
            found[operator] = f"{version} ({groups[group]})" if group in groups else "not installed"
        return found

    async def permissions(self) -> None:
        groups, path = await self.kube.groups(), await self.kube.path(Query("SelfSubjectAccessReview"))
        missing: dict[str, list[str]] = {}

        async def review(scope: str, group: str, resource: str, verb: str) -> None:
            plural, _, sub = resource.partition("/")
            asked = {"namespace": scope, "group": group, "resource": plural, "subresource": sub, "verb": verb}
            reply = await self.kube.read(Call("POST", path, {"spec": {"resourceAttributes": asked}}))
            if not reply.json()["status"]["allowed"]:
                missing.setdefault(f"{plural}.{group}".rstrip(".") + f"/{sub}".rstrip("/"), []).append(verb)

        await in_batches(
            review(scope, group, resource, verb)
            for scope, table in ((self.scope, permissions.NAMESPACED), ("", permissions.CLUSTER_WIDE))
            for (group, resource), verbs in table.items()
            for verb in verbs
            if not group or group in groups
        )
        for resource, verbs in missing.items():
            role = (
                f"role changeover -n {self.scope}"
                if self.scope and "cluster" not in resource[:7]
                else "clusterrole changeover"
            )
            mend = f"kubectl create {role} --resource={resource} --verb={','.join(sorted(verbs))}  # and bind it"
            self.findings.append(Finding(object=resource, problem=f"you may not {', '.join(sorted(verbs))}", mend=mend))

    async def objects(self) -> None:
        found = await targets(self.kube, [], [self.scope])
        await in_batches(map(self._examine, found))
        known = set(map(uid, found))
        for obj in await self.kube.list(Query("Lease", self.scope, labels=lease.BUSY)):
            with suppress(Refused):
                record = lease.record_on(obj)
                self.waits += [f"{namespace(obj)}/{record.target}: {wait}" for wait in waits(record, self.kube.now())]
                if (holder := record.holder) and lease.target_uid(obj) not in known:
                    if holder.claim.expired(self.kube.now()):
                        self._orphan(obj, f"our {holder.result.operation} of {record.target} has no workflow")
                    else:
                        self.findings += lock_findings(namespace(obj), record, self.kube.now())
                    known.add(lease.target_uid(obj))
        for cluster in await self.kube.list(Query("RayCluster", self.scope)):
            self.kuberay = annotation(cluster, ray.VERSION) or self.kuberay
            if label(cluster, names.HOLD) not in ("", *known):
                self._orphan(cluster, "our finalizer or label is on it, and no workflow is running")
            elif deleting(cluster) and label(cluster, names.GUARDED) and await guard_is_done(self.kube, cluster, 60):
                self._orphan(cluster, "the guard's finalizer holds it, and no worker has removed that")

    def _orphan(self, obj: Obj, problem: str) -> None:
        mend = f"changeover release --expired -n {namespace(obj)}"
        self.findings.append(Finding(object=ref(obj), namespace=namespace(obj), problem=problem, mend=mend))

    async def _examine(self, obj: Obj) -> None:
        try:
            s = await snapshot(self.kube, obj, references=True)
            await self._reach(s)
            self.findings += findings(s, await lease.read(self.kube, namespace(obj), uid(obj)), self.kube.now())
        except (Refused, ApiError) as error:
            if isinstance(error, ApiError) and error.status == 403:
                raise
            mend = f"kubectl describe {ref(obj)} -n {namespace(obj)}"
            self.findings.append(Finding(object=ref(obj), namespace=namespace(obj), problem=str(error), mend=mend))

    async def _reach(self, s: Snapshot) -> None:
        for head in (pod for pod in s.pods if label(pod, "ray.io/node-type") == "head" and pods.ready(pod)):
            self.heads += 1
            try:
                await (await Ray.connect(self.kube, head)).job("changeover-ping")
                self.reached += 1
            except ApiError as error:
                port, where = ray.port(head, "dashboard", 8265), namespace(head)
                mend = f"kubectl get networkpolicy -n {where}  # the API server must reach port {port} of {name(head)}"
                problem = f"Ray cannot be reached: {error}"
                self.findings.append(Finding(object=ref(s.target), namespace=where, problem=problem, mend=mend))

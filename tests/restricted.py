"""The samples as OpenShift would have them: under the restricted Pod Security level, with a UID that no image knows."""

from changeover.kube.client import Call
from changeover.local.samples import Samples
from changeover.objects import owner_reference

ARBITRARY_UID = 1_000_680_000


def _pod_specs(value):
    if isinstance(value, dict) and "containers" in value:
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _pod_specs(each)


class RestrictedSamples(Samples):
    def _object(self, kind, name, spec, queue=None):
        if kind == "RayJob":  # KubeRay's own submitter pod would be rejected
            container = {"name": "ray-job-submitter", "image": self.image}
            spec["submitterPodTemplate"] = {"spec": {"restartPolicy": "Never", "containers": [container]}}
        for pod in [*_pod_specs(spec)]:
            self._restrict(pod, name)
        return super()._object(kind, name, spec, queue)

    def _restrict(self, pod, name):
        pod["securityContext"] = {
            "runAsNonRoot": True,
            "runAsUser": ARBITRARY_UID,
            "seccompProfile": {"type": "RuntimeDefault"},
        }
        pod["volumes"] = [volume for volume in pod.get("volumes", []) if "hostPath" not in volume]
        pod["volumes"] += [{"name": "tmp", "emptyDir": {}}]
        for container in (*pod["containers"], *pod.get("initContainers", [])):
            container["securityContext"] = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
            mounts = container.setdefault("volumeMounts", [])
            for state in (mount for mount in mounts if mount["name"] == "state"):
                state["subPath"] = f"{self.namespace}/{name}"
                pod["volumes"].append({"name": "state", "persistentVolumeClaim": {"claimName": "state"}})
            mounts.append({"name": "tmp", "mountPath": "/tmp"})


async def restrict(kube, owner):
    """`owner` is the namespace. Its pods can reach the node's /var/tmp, where any UID may write, only by a claim."""
    namespace = owner["metadata"]["name"]
    await kube.send_patch(owner, {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}})
    size = {"storage": "1Gi"}
    shared = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    metadata = {"name": namespace, "ownerReferences": [owner_reference(owner)]}
    volume = {"metadata": metadata, "spec": shared | {"capacity": size, "hostPath": {"path": "/var/tmp"}}}
    await kube.write(Call("POST", "/api/v1/persistentvolumes", volume))
    claim = {"metadata": {"name": "state"}, "spec": shared | {"volumeName": namespace, "resources": {"requests": size}}}
    await kube.write(Call("POST", f"/api/v1/namespaces/{namespace}/persistentvolumeclaims", claim))

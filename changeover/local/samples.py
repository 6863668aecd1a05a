"""Small objects of every kind, for the demo, the tests and the benchmarks. They run on a real cluster too."""

from dataclasses import dataclass
from importlib.resources import files

import yaml

from changeover.kinds import kueue
from changeover.objects import Obj

ONE_GPU_EACH = {"ray_actor_options": {"num_cpus": 0, "num_gpus": 1}}


@dataclass(frozen=True)
class Samples:
    namespace: str = "default"
    image: str = "rayproject/ray:2.61.0"
    token_auth: bool = True
    gpu: str = "nvidia.com/gpu"
    """A test that must fill the cluster uses a resource of its own."""
    pool: str | None = None
    """If set, pods run only on the nodes that have this as their label `pool`."""

    def _placement(self) -> Obj:
        return {"nodeSelector": {"pool": self.pool}} if self.pool else {}

    def _one_gpu(self) -> Obj:
        return {"limits": {self.gpu: 1}}

    def _object(self, kind: str, name: str, spec: Obj, queue: str | None = None) -> Obj:
        labels = {kueue.QUEUE: queue} if queue else {}
        metadata = {"name": name, "namespace": self.namespace, "labels": labels}
        return {"kind": kind, "metadata": metadata, "spec": spec | ({"suspend": True} if queue else {})}

    def programs(self) -> Obj:
        """The ConfigMap that the Ray samples mount."""
        folder = files("changeover.local.workloads")
        data = {name: (folder / name).read_text() for name in ("train.py", "echo.py")}
        return {"kind": "ConfigMap", "metadata": {"name": "programs", "namespace": self.namespace}, "data": data}

    def cluster_spec(self, name: str, workers: int = 1, gated: bool = False, **env: str) -> Obj:
        """`gated` pods are never scheduled, which makes large fleets cheap."""

        def group(resources: Obj) -> Obj:
            variables = {"PYTHONPATH": "/programs", "STATE": "/state", **env}
            variables |= {} if self.token_auth else {"RAY_AUTH_MODE": "disabled"}
            container = {
                "name": "ray",
                "image": self.image,
                "env": [{"name": key, "value": value} for key, value in variables.items()],
                "resources": resources,
                "volumeMounts": [{"name": volume, "mountPath": f"/{volume}"} for volume in ("programs", "state")],
            }
            state = {"path": f"/var/tmp/changeover/{self.namespace}/{name}", "type": "DirectoryOrCreate"}
            volumes = [{"name": "programs", "configMap": {"name": "programs"}}, {"name": "state", "hostPath": state}]
            gates = {"schedulingGates": [{"name": "example.com/never"}]} if gated else {}
            return {
                "rayStartParams": {"num-cpus": "1", "object-store-memory": "100000000"},
                "template": {"spec": {"containers": [container], "volumes": volumes, **gates, **self._placement()}},
            }

        size = {"groupName": "gpu", "replicas": workers, "minReplicas": 0, "maxReplicas": workers}
        spec = {
            "headGroupSpec": group({} if workers else self._one_gpu()),
            "workerGroupSpecs": [size | group(self._one_gpu())][:workers],
        }
        return spec | ({"rayVersion": "2.61.0", "authOptions": {"mode": "token"}} if self.token_auth else {})

    def raycluster(self, name: str = "lab", workers: int = 1, queue: str | None = None, **env: str) -> Obj:
        return self._object("RayCluster", name, self.cluster_spec(name, workers, False, **env), queue)

    def rayjob(
        self, name: str = "train", workers: int = 1, gated: bool = False, queue: str | None = None, **env: str
    ) -> Obj:
        spec: Obj = {
            "entrypoint": "python /programs/train.py",
            "rayClusterSpec": self.cluster_spec(name, workers, gated, **env),
        }
        return self._object("RayJob", name, spec | ({"shutdownAfterJobFinishes": True} if queue else {}), queue)

    def rayservice(self, name: str = "echo", workers: int = 1, **env: str) -> Obj:
        """With one replica on each pod."""
        config = serve_config({"num_replicas": 1 + workers, "max_replicas_per_node": 1})
        cluster = self.cluster_spec(name, workers, False, **{"VERSION": "v1"} | env)
        return self._object("RayService", name, {"serveConfigV2": config, "rayClusterConfig": cluster})

    def gpu_service(self, name: str = "echo", workers: int = 2, **env: str) -> Obj:
        """With a replica on each worker's GPU, and none on the head."""
        service = self.rayservice(name, workers, **env)
        service["spec"]["serveConfigV2"] = serve_config({"num_replicas": workers, **ONE_GPU_EACH})
        return service

    def _replicated_jobs(self, env: dict[str, str], **job_spec: int) -> Obj:
        on_signal = "sleep $SAVE_SECONDS; echo ${LAST_WORDS:-stopping}; exit ${EXIT_STATUS:-0}"
        train = "echo training; while sleep ${SAVE_EVERY:-infinity} & wait; do echo checkpoint saved; done"
        command = ["bash", "-c", f"trap '{on_signal}' TERM; {train}"]
        variables = [{"name": key, "value": value} for key, value in ({"SAVE_SECONDS": "0.2"} | env).items()]
        node = {"name": "node", "image": self.image, "command": command, "resources": self._one_gpu()}
        pod = {
            "initContainers": [{"name": "setup", "image": self.image, "command": ["true"]}],
            "containers": [node | {"env": variables}],
            "restartPolicy": "Never",
            **self._placement(),
        }
        metadata = {"labels": {"trainer.kubeflow.org/trainjob-ancestor-step": "trainer"}}
        template = {"metadata": metadata, "spec": {**job_spec, "template": {"spec": pod}}}
        return {"replicatedJobs": [{"name": "node", "template": template}]}

    def jobset(self, name: str = "batch", pods: int = 2, queue: str | None = None, **env: str) -> Obj:
        return self._object("JobSet", name, self._replicated_jobs(env, parallelism=pods, completions=pods), queue)

    def job(self, name: str = "solo", queue: str | None = None, **env: str) -> Obj:
        return self._object("Job", name, self._replicated_jobs(env)["replicatedJobs"][0]["template"]["spec"], queue)

    def queue(self, name: str, gpus: int) -> list[Obj]:
        """A LocalQueue for Kueue, after the flavor and the ClusterQueue behind it, which have the namespace's name."""
        quotas = {self.gpu: gpus, "cpu": 99, "memory": "99Gi"}
        resources = [{"name": resource, "nominalQuota": quota} for resource, quota in quotas.items()]
        group = {"coveredResources": list(quotas), "flavors": [{"name": self.namespace, "resources": resources}]}
        spec = {
            "namespaceSelector": {},
            "resourceGroups": [group],
            "preemption": {"withinClusterQueue": "LowerPriority"},
        }
        return [
            {"kind": "ResourceFlavor", "metadata": {"name": self.namespace}},
            {"kind": "ClusterQueue", "metadata": {"name": self.namespace}, "spec": spec},
            self._object("LocalQueue", name, {"clusterQueue": self.namespace}),
        ]

    def runtime(self, name: str = "torch") -> Obj:
        spec = {"mlPolicy": {"numNodes": 2}, "template": {"spec": self._replicated_jobs({})}}
        return self._object("TrainingRuntime", name, spec)

    def trainjob(self, name: str = "tune", queue: str | None = None) -> Obj:
        return self._object("TrainJob", name, {"runtimeRef": {"name": "torch", "kind": "TrainingRuntime"}}, queue)


def serve_config(deployment: Obj, import_path: str = "echo:app") -> str:
    app = {"name": "echo", "import_path": import_path, "deployments": [{"name": "Echo", **deployment}]}
    return yaml.safe_dump({"applications": [app]})

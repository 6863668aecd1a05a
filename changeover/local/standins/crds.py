"""Installs the custom kinds."""

import asyncio
from typing import NamedTuple

from changeover.kube.client import Kube
from changeover.local.standins import schemas
from changeover.objects import Obj, Query


class Definition(NamedTuple):
    api_version: str
    spec: Obj
    scope: str = "Namespaced"


_RAY, _TRAINER, _KUEUE = "ray.io/v1", "trainer.kubeflow.org/v1alpha1", "kueue.x-k8s.io/v1beta2"
KINDS = {
    "RayCluster": Definition(_RAY, schemas.RAY_CLUSTER),
    "RayJob": Definition(_RAY, schemas.RAY_JOB),
    "RayService": Definition(_RAY, schemas.RAY_SERVICE),
    "JobSet": Definition("jobset.x-k8s.io/v1alpha2", schemas.JOB_SET),
    "TrainJob": Definition(_TRAINER, schemas.TRAIN_JOB),
    "TrainingRuntime": Definition(_TRAINER, schemas.TRAINING_RUNTIME),
    "ClusterTrainingRuntime": Definition(_TRAINER, schemas.TRAINING_RUNTIME, "Cluster"),
    "Workload": Definition(_KUEUE, schemas.WORKLOAD),
    "LocalQueue": Definition(_KUEUE, schemas.ANY_OBJECT),
    "ClusterQueue": Definition(_KUEUE, schemas.ANY_OBJECT, "Cluster"),
    "ResourceFlavor": Definition(_KUEUE, schemas.ANY_OBJECT, "Cluster"),
}


async def install(kube: Kube) -> None:
    """Returns once every kind is served."""
    await asyncio.gather(*(kube.create(_crd(kind, definition)) for kind, definition in KINDS.items()))
    await asyncio.sleep(0.3)  # discovery lags, and its answer is kept for a while
    await asyncio.gather(*(_served(kube, kind) for kind in KINDS))


async def _served(kube: Kube, kind: str) -> None:
    for _ in range(1200):
        if (await kube.listing(Query(kind)))[1]:
            return
        await asyncio.sleep(0.1)
    raise TimeoutError(f"{kind} is not served")


def _crd(kind: str, definition: Definition) -> Obj:
    group, version = definition.api_version.split("/")
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": schemas.closed(spec=definition.spec, status=schemas.ANY_OBJECT)}
    served = {"name": version, "served": True, "storage": True, "subresources": {"status": {}}, "schema": schema}
    spec = {"group": group, "scope": definition.scope, "names": {"kind": kind, "plural": plural}, "versions": [served]}
    return {"kind": "CustomResourceDefinition", "metadata": {"name": f"{plural}.{group}"}, "spec": spec}

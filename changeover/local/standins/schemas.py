"""The specs of the custom kinds, as strict as the real CRDs in what Changeover reads or writes.

A cluster's spec is checked down to its containers' variables, ports and resources. Other structures take any field.
"""

from changeover.objects import Obj

STRING: Obj = {"type": "string"}
INTEGER: Obj = {"type": "integer"}
BOOLEAN: Obj = {"type": "boolean"}
ANY_OBJECT: Obj = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}


def closed(*required: str, **fields: Obj) -> Obj:
    """An object with only these fields. Any other is dropped, or refused under strict validation."""
    return {"type": "object", "properties": fields, "required": list(required)}


def partial(*required: str, **fields: Obj) -> Obj:
    """An object with these fields, and any others."""
    return closed(*required, **fields) | ANY_OBJECT


def _list_of(item: Obj) -> Obj:
    return {"type": "array", "items": item}


def _map_of(value: Obj) -> Obj:
    return {"type": "object", "additionalProperties": value}


def _each(schema: Obj, fields: str) -> dict[str, Obj]:
    return dict.fromkeys(fields.split(), schema)


def _default(schema: Obj, value: object) -> Obj:
    return schema | {"default": value}


def _one_of(*values: str) -> Obj:
    return STRING | {"enum": list(values)}


def _immutable(schema: Obj) -> Obj:
    """As in the real CRDs, the rule applies only if both versions have the field."""
    return schema | {"x-kubernetes-validations": [{"rule": "self == oldSelf", "message": "field is immutable"}]}


def _managed_by(operator: str) -> Obj:
    return _immutable(_one_of(operator, "kueue.x-k8s.io/multikueue"))


# Pods

_QUANTITIES = _map_of({"x-kubernetes-int-or-string": True})
_PORT = closed(
    "containerPort",
    protocol=_default(STRING, "TCP"),
    **_each(INTEGER, "containerPort hostPort"),
    **_each(STRING, "name hostIP"),
)
_CONTAINER = closed(
    "name",
    env=_list_of(closed("name", name=STRING, value=STRING, valueFrom=ANY_OBJECT)),
    ports=_list_of(_PORT),
    resources=closed(limits=_QUANTITIES, requests=_QUANTITIES, claims=_list_of(ANY_OBJECT)),
    **_each(STRING, "name image imagePullPolicy workingDir restartPolicy"),
    **_each(STRING, "terminationMessagePath terminationMessagePolicy"),
    **_each(BOOLEAN, "stdin stdinOnce tty"),
    **_each(_list_of(STRING), "command args"),
    **_each(ANY_OBJECT, "lifecycle securityContext startupProbe readinessProbe livenessProbe"),
    **_each(_list_of(ANY_OBJECT), "envFrom volumeMounts volumeDevices resizePolicy restartPolicyRules"),
)
_POD_SPEC = closed(
    "containers",
    nodeSelector=_map_of(STRING),
    overhead=_QUANTITIES,
    **_each(_list_of(_CONTAINER), "containers initContainers"),
    **_each(INTEGER, "terminationGracePeriodSeconds activeDeadlineSeconds priority"),
    **_each(STRING, "restartPolicy serviceAccountName serviceAccount runtimeClassName"),
    **_each(STRING, "nodeName schedulerName priorityClassName preemptionPolicy"),
    **_each(STRING, "hostname hostnameOverride subdomain dnsPolicy"),
    **_each(BOOLEAN, "hostNetwork hostPID hostIPC hostUsers shareProcessNamespace"),
    **_each(BOOLEAN, "automountServiceAccountToken enableServiceLinks setHostnameAsFQDN"),
    **_each(ANY_OBJECT, "affinity securityContext dnsConfig os resources schedulingGroup"),
    **_each(_list_of(ANY_OBJECT), "volumes tolerations schedulingGates readinessGates topologySpreadConstraints"),
    **_each(_list_of(ANY_OBJECT), "imagePullSecrets hostAliases resourceClaims ephemeralContainers"),
)
_POD_METADATA = closed(
    finalizers=_list_of(STRING), **_each(STRING, "name namespace"), **_each(_map_of(STRING), "labels annotations")
)
_POD_TEMPLATE = closed(metadata=_POD_METADATA, spec=_POD_SPEC)

# KubeRay

_KUBERAY = _managed_by("ray.io/kuberay-operator")
_GROUP = {"template": _POD_TEMPLATE, **_each(_map_of(STRING), "rayStartParams resources labels")}
_HEAD_GROUP = closed(
    "template", enableIngress=BOOLEAN, serviceType=STRING, **_each(ANY_OBJECT, "headService ingressOptions"), **_GROUP
)
_WORKER_GROUP = closed(
    "groupName",
    "template",
    groupName=STRING,
    suspend=BOOLEAN,
    idleTimeoutSeconds=INTEGER,
    scaleStrategy=closed(workersToDelete=_list_of(STRING)),
    maxReplicas=_default(INTEGER, 2**31 - 1),
    numOfHosts=_default(INTEGER, 1),
    **_each(_default(INTEGER, 0), "replicas minReplicas priority"),
    **_GROUP,
)
RAY_CLUSTER = closed(
    "headGroupSpec",
    headGroupSpec=_HEAD_GROUP,
    workerGroupSpecs=_list_of(_WORKER_GROUP),
    managedBy=_KUBERAY,
    rayVersion=STRING,
    headServiceAnnotations=_map_of(STRING),
    authOptions=closed(mode=_one_of("token", "disabled"), secretName=STRING, enableK8sTokenAuth=BOOLEAN),
    upgradeStrategy=closed(type=_one_of("None", "Recreate")),
    networkPolicy=partial(mode=_default(STRING, "DenyAll")),
    **_each(BOOLEAN, "suspend enableInTreeAutoscaling"),
    **_each(ANY_OBJECT, "autoscalerOptions gcsFaultToleranceOptions historyServerOptions tlsOptions"),
)
RAY_SERVICE = closed(
    "rayClusterConfig",
    rayClusterConfig=RAY_CLUSTER,
    serveConfigV2=STRING,
    serveService=ANY_OBJECT,
    managedBy=_KUBERAY,
    upgradeStrategy=closed(type=STRING, clusterUpgradeOptions=partial(maxSurgePercent=_default(INTEGER, 100))),
    rayClusterDeletionDelaySeconds=INTEGER | {"minimum": 0},
    **_each(BOOLEAN, "suspend excludeHeadPodFromServeSvc"),
    **_each(INTEGER, "serviceUnhealthySecondThreshold deploymentUnhealthySecondThreshold"),
)
RAY_JOB = partial(
    rayClusterSpec=RAY_CLUSTER,
    managedBy=_KUBERAY,
    submissionMode=_default(STRING, "K8sJobMode"),
    **_each(STRING, "entrypoint jobId"),
    **_each(BOOLEAN, "suspend shutdownAfterJobFinishes"),
    **_each(_default(INTEGER, 0), "backoffLimit ttlSecondsAfterFinished"),
)

# JobSet, Trainer and Kueue

_REPLICATED_JOBS = _list_of(
    partial("name", name=STRING, replicas=_default(INTEGER, 1), groupName=_default(STRING, "default"))
)
JOB_SET = partial(
    replicatedJobs=_REPLICATED_JOBS,
    suspend=BOOLEAN,
    managedBy=STRING,
    **_each(_immutable(ANY_OBJECT), "network startupPolicy successPolicy failurePolicy"),
)
TRAINING_RUNTIME = partial(template=partial(spec=partial(replicatedJobs=_REPLICATED_JOBS)))

_TRAINER = "trainer.kubeflow.org/trainjob-controller"
_RUNTIME_REF = closed(
    "name",
    name=STRING,
    apiGroup=_default(STRING, "trainer.kubeflow.org"),
    kind=_default(STRING, "ClusterTrainingRuntime"),
)
TRAIN_JOB = closed(
    "runtimeRef",
    runtimeRef=_immutable(_RUNTIME_REF),
    runtimePatches=_list_of(partial("manager", manager=STRING)),
    suspend=_default(BOOLEAN, False),
    managedBy=_default(_managed_by(_TRAINER), _TRAINER),
    activeDeadlineSeconds=_immutable(INTEGER | {"minimum": 1}),
    **_each(_immutable(ANY_OBJECT), "trainer initializer"),
)
WORKLOAD = partial(active=_default(BOOLEAN, True))

# Required: the image that you built from deploy/Dockerfile.
image: ""
imagePullSecrets: []
command: [changeover]

# The namespaces that the workers may act in. Empty means the release's own.
namespaces: []
# Give the workers their rights in every namespace instead.
allNamespaces: false
# Let the workers cordon nodes, and list every pod. `evacuate` and changeover.io/on-drain need that.
nodes: false

temporal:
  # Required: a Secret whose keys are Temporal's standard variables. TEMPORAL_ADDRESS is needed; TEMPORAL_NAMESPACE,
  # TEMPORAL_API_KEY and TEMPORAL_TLS_{CLIENT_CERT,CLIENT_KEY,SERVER_CA_CERT}_DATA are optional.
  secret: ""
  taskQueue: changeover

replicas: 2

# The most time that a guarded job gets to save when someone else suspends it.
guardCap: 60s
# The most time for which the guard's disruption budget blocks a drain.
drainCap: 30m

# Other fingerprints of this cluster, for users whose kubeconfig reaches it through a proxy. A refusal gives the value.
clusterAliases: []

# How often `changeover release --expired` runs. It needs neither Temporal nor a worker.
releaseSchedule: "* * * * *"

# A PodMonitor and the alert rules, for the Prometheus operator.
monitoring: false

# Unless you set limits.memory, it is 512Mi, and 6Mi more for the watches of each of `namespaces`.
resources:
  requests: {cpu: 100m, memory: 256Mi}
nodeSelector: {}
tolerations: []
priorityClassName: ""

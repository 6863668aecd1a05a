"""Every name that Changeover leaves in Kubernetes or Temporal. They are stored, so they never change."""

TASK_QUEUE = "changeover"
MANAGER = "changeover"

# Set by users, on their own objects. The docstrings go into docs/reference.md.
GUARD = "changeover.io/guard"  # also the finalizer that it brings
"""A label. With `true`, the guard looks after changes that Git, Kueue or kubectl makes to the object."""
CHECKPOINT_TIMEOUT = "changeover.io/checkpoint-timeout"
CHECKPOINT_COMMAND = "changeover.io/checkpoint-command"
"""The object's default for `--checkpoint-command`, and the only way to give one to a member of a fleet."""
FINISHED_INDEXES = "changeover.io/finished-indexes"
"""`rerun` if a job's indexes are ranks, which must all run again; `keep` if they are independent shards."""
GIT_IGNORES = "changeover.io/git-ignores"
"""`true` once Argo CD or Flux ignores the fields that Changeover changes, so that it need not refuse."""
ON_DRAIN = "changeover.io/on-drain"
"""With `move`, the guard moves the object off a node that is cordoned, or tainted for removal."""

# Set by us.
CORDONED = "changeover.io/cordoned"  # label on a node that an evacuation has cordoned, and an annotation with its id
BUDGET = "changeover.io/budget"  # label on our PodDisruptionBudgets
BLOCKING_SINCE = "changeover.io/blocking-since"  # annotation on one that keeps a pod on a node that is to be drained
SUSPENDED = "changeover.io/suspended"  # annotation on the target: a records.SuspendRecord
HOLD = "changeover.io/hold"  # a finalizer, and a label that gives the target's UID
GUARDED = "changeover.io/guarded"  # label on a RayCluster that carries the guard's finalizer
TRAFFIC = "changeover.io/traffic"  # label on the pods that take a canary's traffic: the RayService's UID
REJECTED = "changeover.io/rejected"  # label and annotation on a RayCluster that the guard keeps suspended
LOCK_RECORD = "changeover.io/ledger"  # annotation on the Lease: a records.LockRecord
LOCK_STATE = "changeover.io/turn"  # label on the Lease: "busy" or "free"
STAGED = "changeover.io/staged"  # the type of a Secret that a request may name
GATE = "changeover-gate"  # the Serve application that keeps KubeRay from switching

"""Every name that Changeover leaves in Kubernetes or Temporal. They are stored, so they never change."""

TASK_QUEUE = "changeover"
MANAGER = "changeover"

# Set by users, on their own objects.
GUARD = "changeover.io/guard"  # a label, and also the finalizer that it brings
CHECKPOINT_TIMEOUT = "changeover.io/checkpoint-timeout"
CHECKPOINT_COMMAND = "changeover.io/checkpoint-command"
FINISHED_INDEXES = "changeover.io/finished-indexes"  # "rerun" or "keep"
GIT_IGNORES = "changeover.io/git-ignores"

# Set by us.
SUSPENDED = "changeover.io/suspended"  # annotation on the target: a records.SuspendRecord
HOLD = "changeover.io/hold"  # a finalizer, and a label that gives the target's UID
GUARDED = "changeover.io/guarded"  # label on a RayCluster that carries the guard's finalizer
LOCK_RECORD = "changeover.io/ledger"  # annotation on the Lease: a records.LockRecord
LOCK_STATE = "changeover.io/turn"  # label on the Lease: "busy" or "free"
STAGED = "changeover.io/staged"  # the type of a Secret that a request may name
GATE = "changeover-gate"  # the Serve application that keeps KubeRay from switching

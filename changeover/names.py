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

# Set by us.
SUSPENDED = "changeover.io/suspended"  # annotation on the target: a records.SuspendRecord
HOLD = "changeover.io/hold"  # a finalizer, and a label that gives the target's UID
GUARDED = "changeover.io/guarded"  # label on a RayCluster that carries the guard's finalizer
TRAFFIC = "changeover.io/traffic"  # label on the pods that take a canary's traffic: the RayService's UID
REJECTED = "changeover.io/rejected"  # label and annotation on a RayCluster that the guard keeps suspended
LOCK_RECORD = "changeover.io/ledger"  # annotation on the Lease: a records.LockRecord
LOCK_STATE = "changeover.io/turn"  # label on the Lease: "busy" or "free"
STAGED = "changeover.io/staged"  # the type of a Secret that a request may name
GATE = "changeover-gate"  # the Serve application that keeps KubeRay from switching

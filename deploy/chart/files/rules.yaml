# Everything that a worker may do, and why. `make rules` writes this file from changeover/permissions.py.
namespaced:
  # Set spec.suspend, and leave the annotation that resume reads.
  - {apiGroups: ["ray.io"], resources: [rayjobs], verbs: [get, list, watch, patch]}
  # Store the commit point without waiting for KubeRay.
  - {apiGroups: ["ray.io"], resources: [rayjobs/status], verbs: [patch]}
  # Delete a RayJob's submitter behind a finalizer.
  # Make a JobSet's Jobs follow it, or run one again.
  # Set a Job's spec.suspend.
  - {apiGroups: ["batch"], resources: [jobs], verbs: [get, list, watch, patch, delete]}
  # Suspend a cluster, or delete it behind a finalizer.
  - {apiGroups: ["ray.io"], resources: [rayclusters], verbs: [get, list, watch, patch, delete]}
  # Sign in to a RayCluster with enableK8sTokenAuth, as its head pod's own account.
  - {apiGroups: [""], resources: [serviceaccounts/token], verbs: [create]}
  # Suspend a RayService, or change its spec.
  - {apiGroups: ["ray.io"], resources: [rayservices], verbs: [get, list, watch, patch]}
  # Name the cluster to go back to.
  - {apiGroups: ["ray.io"], resources: [rayservices/status], verbs: [patch]}
  # Set a TrainJob's spec.suspend.
  - {apiGroups: ["trainer.kubeflow.org"], resources: [trainjobs], verbs: [list, watch, patch]}
  # Clear the failure of a TrainJob that is restarted.
  - {apiGroups: ["trainer.kubeflow.org"], resources: [trainjobs/status], verbs: [patch]}
  # Compare a TrainJob with its runtime.
  - {apiGroups: ["trainer.kubeflow.org"], resources: [trainingruntimes], verbs: [list, watch]}
  # Only --adopt-runtime deletes one.
  # Set a JobSet's spec.suspend.
  - {apiGroups: ["jobset.x-k8s.io"], resources: [jobsets], verbs: [delete, list, watch, patch]}
  # Read Trainer's snapshot of a runtime, or adopt a new one.
  - {apiGroups: [""], resources: [configmaps], verbs: [list, watch, delete]}
  # Clear the failure of a JobSet that is restarted.
  - {apiGroups: ["jobset.x-k8s.io"], resources: [jobsets/status], verbs: [patch]}
  # Set spec.active on what Kueue manages. Delete a failed job's Workload, so that the job queues again.
  - {apiGroups: ["kueue.x-k8s.io"], resources: [workloads], verbs: [list, watch, patch, delete]}
  # Give pods a deadline in case every worker dies, delete them with a short grace, and label a canary's.
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, patch, delete, deletecollection]}
  # See a job log its checkpoint, tell how a pod ended, and keep its last lines.
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  # Reach Ray's dashboard and Serve. Ray runs any job that it is sent, so this amounts to exec in Ray pods.
  - {apiGroups: [""], resources: [pods/proxy], verbs: [get, create, update]}
  # Read Ray's token. Keep specs, headers and logs out of Temporal. There is no list: Secrets are read by name.
  - {apiGroups: [""], resources: [secrets], verbs: [get, create, patch, delete]}
  # See traffic move.
  # Give a canary its share of the traffic.
  - {apiGroups: [""], resources: [services], verbs: [list, watch, get, patch]}
  # See traffic move.
  - {apiGroups: ["discovery.k8s.io"], resources: [endpointslices], verbs: [list, watch]}
  # Learn whether something that lags behind the EndpointSlices points at a Service.
  - {apiGroups: ["networking.k8s.io"], resources: [ingresses], verbs: [list]}
  # Learn whether something that lags behind the EndpointSlices points at a Service.
  - {apiGroups: ["gateway.networking.k8s.io"], resources: [httproutes], verbs: [list]}
  # Learn whether something that lags behind the EndpointSlices points at a Service.
  - {apiGroups: ["gateway.networking.k8s.io"], resources: [grpcroutes], verbs: [list]}
  # Learn whether something that lags behind the EndpointSlices points at a Service.
  - {apiGroups: ["gateway.networking.k8s.io"], resources: [referencegrants], verbs: [list]}
  # Lock an object, and record what is done.
  # Make a Lease go with its object. OpenShift lets only those who may delete something give it an owner.
  - {apiGroups: ["coordination.k8s.io"], resources: [leases], verbs: [get, list, watch, create, patch, delete]}
  # Hold a drain while we move work.
  - {apiGroups: ["policy"], resources: [poddisruptionbudgets], verbs: [get, list, watch, create, patch, delete]}
  # Say what happened, and learn why an operator rejects a spec.
  - {apiGroups: [""], resources: [events], verbs: [create, list]}
clusterWide:
  # Most runtimes are in no namespace.
  - {apiGroups: ["trainer.kubeflow.org"], resources: [clustertrainingruntimes], verbs: [list, watch]}
nodes:
  # Cordon a node, or see that someone has.
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
  # Count the free GPUs of the other nodes, and name the pods that are not ours.
  - {apiGroups: [""], resources: [pods], verbs: [list]}

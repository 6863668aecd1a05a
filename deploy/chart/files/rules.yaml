# Everything that a worker may do, and why. Lists and watches are how it reads and waits.
namespaced:
  # Set spec.suspend, change a RayService's spec, and leave the mark that resume reads.
  - {apiGroups: [ray.io], resources: [rayjobs, rayservices], verbs: [get, list, watch, patch]}
  # Store the commit point without waiting for KubeRay, and name the cluster to go back to.
  - {apiGroups: [ray.io], resources: [rayjobs/status, rayservices/status], verbs: [patch]}
  # Hold a cluster or a submitter with a finalizer or a label, then delete it.
  - {apiGroups: [ray.io], resources: [rayclusters], verbs: [get, list, watch, patch, delete]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get, list, watch, patch, delete]}
  # Set spec.suspend, and compare a TrainJob with its runtime.
  - {apiGroups: [trainer.kubeflow.org], resources: [trainjobs], verbs: [list, watch, patch]}
  - {apiGroups: [trainer.kubeflow.org], resources: [trainingruntimes], verbs: [list, watch]}
  # Make a JobSet follow its TrainJob. Only --adopt-runtime deletes one, with Trainer's snapshot of the runtime.
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [list, watch, patch, delete]}
  - {apiGroups: [""], resources: [configmaps], verbs: [list, watch, delete]}
  # Clear the failure of a job that is restarted.
  - {apiGroups: [trainer.kubeflow.org], resources: [trainjobs/status], verbs: [patch]}
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets/status], verbs: [patch]}
  # Set spec.active on what Kueue manages. Delete a failed job's Workload, so that the job queues again.
  - {apiGroups: [kueue.x-k8s.io], resources: [workloads], verbs: [list, watch, patch, delete]}
  # Give pods a deadline in case every worker dies, and delete them with a short grace.
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, patch, delete]}
  # See a job log its checkpoint, tell how a pod answered its signal, and keep its last lines.
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  # Reach Ray's dashboard and Serve's port. Ray runs any job that it is sent, so this amounts to exec in Ray pods.
  - {apiGroups: [""], resources: [pods/proxy], verbs: [get, create, update]}
  # Read Ray's token. Keep specs, probe headers and logs out of Temporal. There is no list: Secrets are read by name.
  - {apiGroups: [""], resources: [secrets], verbs: [get, create, patch, delete]}
  # See traffic move.
  - {apiGroups: [""], resources: [services], verbs: [list, watch]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  # Learn whether something that lags behind the EndpointSlices points at a Service.
  - {apiGroups: [networking.k8s.io], resources: [ingresses], verbs: [list]}
  - {apiGroups: [gateway.networking.k8s.io], resources: [httproutes, grpcroutes, referencegrants], verbs: [list]}
  # Take turns, and write down what has been done.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, create, patch]}
  # Tell `kubectl describe` what happened.
  - {apiGroups: [""], resources: [events], verbs: [create]}
clusterWide:
  # Compare a TrainJob with its runtime, which is usually not in any namespace.
  - {apiGroups: [trainer.kubeflow.org], resources: [clustertrainingruntimes], verbs: [list, watch]}

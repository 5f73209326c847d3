apiVersion: v1
kind: ServiceAccount
{{ include "gpubus.metadata" (list . "scheduler" "gpubus-scheduler") }}
---
# The cluster's own roles for a scheduler, which keep pace with its version.
{{ include "gpubus.binding" (list . "scheduler" "gpubus-scheduler" "ClusterRole" "system:kube-scheduler") }}
---
{{ include "gpubus.binding" (list . "scheduler" "gpubus-scheduler-volumes" "ClusterRole" "system:volume-scheduler") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "gpubus.metadata" (list . "scheduler" "gpubus-scheduler") }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [gpubus-scheduler], verbs: [get, update]}
---
{{ include "gpubus.binding" (list . "scheduler" "gpubus-scheduler" "Role" "gpubus-scheduler") }}

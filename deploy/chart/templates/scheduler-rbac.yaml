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
---
# Beside a DeviceClass, the scheduler takes shares only to nodes on which the server lists their sizes.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "gpubus.clusterMetadata" (list . "server" "gpubus-device-classes") }}
rules:
  - {apiGroups: [resource.k8s.io], resources: [deviceclasses], verbs: [list, watch]}
  {{- /* Rendered with no cluster to ask, only the version says that there may be such a class. */}}
  {{- if or (.Capabilities.APIVersions.Has "resource.k8s.io/v1/DeviceClass") (semverCompare ">=1.36.0-0" .Capabilities.KubeVersion.Version) }}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  {{- end }}
---
{{ include "gpubus.binding" (list . "server" "gpubus-server-device-classes" "ClusterRole" "gpubus-device-classes") }}

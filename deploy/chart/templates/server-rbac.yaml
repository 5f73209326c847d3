apiVersion: v1
kind: ServiceAccount
{{ include "gpubus.metadata" (list . "server" "gpubus-server") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "gpubus.clusterMetadata" (list . "server" "gpubus-server") }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch, patch]}
  # To list sizes on share nodes beside a DeviceClass, and to remove what other plugins have left.
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  - {apiGroups: [resource.k8s.io], resources: [deviceclasses, resourceslices], verbs: [list, watch]}
  # To count the cards of NVIDIA's DRA driver, and to queue the pods that claim them.
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get, list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaimtemplates], verbs: [get]}
  - {apiGroups: [""], resources: [namespaces, persistentvolumeclaims, persistentvolumes], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, patch]}
  # To tell a gated pod why it waits, and to nominate its node.
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods/binding, pods/eviction, events], verbs: [create]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
  - apiGroups: [scheduling.x-k8s.io, scheduling.volcano.sh, scheduling.run.ai, scheduling.k8s.io]
    resources: [podgroups]
    verbs: [get, list, watch]
  # To see which pods of an operator's object have to start together.
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [list, watch]}
  - {apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets], verbs: [list, watch]}
  - {apiGroups: [ray.io], resources: [rayclusters], verbs: [list, watch]}
  # The patch suspends and resumes one that the loss of a pod would fail.
  - apiGroups: [kubeflow.org]
    resources: [pytorchjobs, tfjobs, mpijobs, xgboostjobs, paddlejobs, jaxjobs]
    verbs: [list, watch, patch]
  {{- if (.Values.gangs | default dict).enqueueVolcanoGroups }}
  - {apiGroups: [scheduling.volcano.sh], resources: [podgroups, podgroups/status], verbs: [patch]}
  {{- end }}
  - {apiGroups: [""], resources: [resourcequotas], verbs: [list, watch]}
  - {apiGroups: [""], resources: [resourcequotas/status], verbs: [patch]}
  - apiGroups: [nos.nebuly.com, scheduling.x-k8s.io]
    resources: [elasticquotas, compositeelasticquotas]
    verbs: [list, watch]
  - apiGroups: [nos.nebuly.com, scheduling.x-k8s.io]
    resources: [elasticquotas/status, compositeelasticquotas/status]
    verbs: [patch]
  - {apiGroups: [gpubus.io], resources: [teams], verbs: [list, watch]}
  - {apiGroups: [gpubus.io], resources: [teams/status], verbs: [patch]}
  - {apiGroups: [scheduling.run.ai], resources: [queues], verbs: [list, watch]}
  - {apiGroups: [scheduling.run.ai], resources: [queues/status], verbs: [patch]}
  # To see whether KAI itself serves its queues.
  - {apiGroups: [kai.scheduler], resources: [configs], verbs: [list]}
  - {apiGroups: [apps], resources: [deployments], verbs: [list]}
  # To say that these are not enforced.
  - {apiGroups: [scheduling.volcano.sh], resources: [queues], verbs: [list]}
  - {apiGroups: [kueue.x-k8s.io], resources: [clusterqueues], verbs: [list]}
  # To see who created the workload of a new pod.
  {{- (.Files.Get "files/people.yaml" | fromYaml).rules | toYaml | nindent 2 }}
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
  # To learn who runs a command. It creates one only as a dry run, which the policy has to refuse.
  - {apiGroups: [gpubus.io], resources: [logins], verbs: [create, get, list, delete]}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
    resourceNames: [gpubus-logins]
    verbs: [get]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [gpubus]
    verbs: [get, patch]
---
{{ include "gpubus.binding" (list . "server" "gpubus-server" "ClusterRole" "gpubus-server") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "gpubus.metadata" (list . "server" "gpubus-server") }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [gpubus], verbs: [get, update]}
  {{- if .Values.server.nodePools }}
  - {apiGroups: [""], resources: [pods], verbs: [create, delete]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [gpubus-node-pools], verbs: [get, patch]}
  {{- end }}
  {{- if not .Values.tls.serverSecret }}
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [gpubus-tls, gpubus-tls-scheduler]
    verbs: [get, update]
  {{- end }}
---
{{ include "gpubus.binding" (list . "server" "gpubus-server" "Role" "gpubus-server") }}

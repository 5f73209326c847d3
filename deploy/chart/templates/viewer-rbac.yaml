{{- $everyone := list (dict "kind" "Group" "name" "system:authenticated") }}
# The command reads as this account, so that the server never sees a user's own credentials.
apiVersion: v1
kind: ServiceAccount
{{ include "gpubus.metadata" (list . "server" "gpubus-viewer") }}
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "gpubus.clusterMetadata" (list . "server" "gpubus-reader") }}
rules:
  - {apiGroups: [gpubus.io], resources: [views], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
{{ include "gpubus.clusterMetadata" (list . "server" "gpubus-reader") }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpubus-reader}
subjects:
  - {kind: ServiceAccount, name: gpubus-viewer, namespace: {{ quote .Release.Namespace }}}
---
# For people. Bind it with a RoleBinding in this namespace: under a ClusterRoleBinding these names
# would match in every other namespace too.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "gpubus.clusterMetadata" (list . "server" "gpubus-viewer") }}
rules:
  - {apiGroups: [""], resources: [serviceaccounts/token], resourceNames: [gpubus-viewer], verbs: [create]}
  # `gpubus plan` sends its question as a POST.
  - {apiGroups: [""], resources: [services/proxy], resourceNames: ["https:gpubus:443"], verbs: [get, create]}
{{- with .Values.rbac.viewers }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "gpubus.metadata" (list $ "server" "gpubus-viewers") }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpubus-viewer}
subjects: {{- toYaml . | nindent 2 }}
{{- end }}
---
# What `gpubus jobs`, `serving` and `why KIND/NAME` list with people's own rights. Nobody has it
# until you bind it in their namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "gpubus.clusterMetadata" (list . "server" "gpubus-workloads") }}
rules:
  - {apiGroups: [""], resources: [pods, events, services], verbs: [list]}
  - {apiGroups: [apps], resources: [deployments, statefulsets, replicasets, daemonsets], verbs: [list]}
  - {apiGroups: [batch, batch.volcano.sh], resources: [jobs], verbs: [list]}
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [list]}
  - {apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets], verbs: [list]}
  - {apiGroups: [ray.io], resources: [rayclusters, rayjobs, rayservices], verbs: [list]}
  - {apiGroups: [trainer.kubeflow.org], resources: [trainjobs], verbs: [list]}
  - apiGroups: [kubeflow.org]
    resources: [pytorchjobs, tfjobs, mpijobs, xgboostjobs, paddlejobs, jaxjobs]
    verbs: [list]
  - {apiGroups: [kai.alibabacloud.com], resources: [trainingjobs], verbs: [list]}
  - {apiGroups: [sparkoperator.k8s.io], resources: [sparkapplications], verbs: [list]}
  - {apiGroups: [scheduling.volcano.sh], resources: [podgroups], verbs: [list]}
  - {apiGroups: [serving.kserve.io], resources: [inferenceservices], verbs: [list]}
---
# The registration says where gpubus is, and holds no secret.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "gpubus.clusterMetadata" (list . "server" "gpubus-discovery") }}
rules:
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [gpubus]
    verbs: [get]
{{- with ternary $everyone .Values.rbac.viewers .Values.rbac.publicDiscovery }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
{{ include "gpubus.clusterMetadata" (list $ "server" "gpubus-discovery") }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpubus-discovery}
subjects: {{- toYaml . | nindent 2 }}
{{- end }}

# The server notes in this ConfigMap which time the accounts cover, so that a loss is noticed. It
# makes the ConfigMap itself, which therefore outlives the release.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "gpubus.metadata" (list . "server" "gpubus-accounts-witness") }}
rules:
  - {apiGroups: [""], resources: [configmaps], verbs: [create]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [gpubus-accounts], verbs: [get, patch]}
---
{{ include "gpubus.binding" (list . "server" "gpubus-accounts-witness" "Role" "gpubus-accounts-witness") }}
---
# `gpubus accounts import` writes as this account, so that the server never sees a user's own credentials.
apiVersion: v1
kind: ServiceAccount
{{ include "gpubus.metadata" (list . "server" "gpubus-accountant") }}
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "gpubus.clusterMetadata" (list . "server" "gpubus-accounts-writer") }}
rules:
  - {apiGroups: [gpubus.io], resources: [accounts], verbs: [update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
{{ include "gpubus.clusterMetadata" (list . "server" "gpubus-accounts-writer") }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpubus-accounts-writer}
subjects:
  - {kind: ServiceAccount, name: gpubus-accountant, namespace: {{ quote .Release.Namespace }}}
---
# For people who may import, and accept a loss.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "gpubus.metadata" (list . "server" "gpubus-accountant") }}
rules:
  - {apiGroups: [""], resources: [serviceaccounts/token], resourceNames: [gpubus-accountant], verbs: [create]}
  - {apiGroups: [""], resources: [services/proxy], resourceNames: ["https:gpubus:443"], verbs: [get, create]}

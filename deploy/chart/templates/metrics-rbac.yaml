{{- $readers := .Values.rbac.metricsReaders | default list }}
{{- if .Values.serviceMonitor.enabled }}
{{- $readers = append $readers (dict "kind" "ServiceAccount" "name" "gpubus-metrics" "namespace" .Release.Namespace) }}
# The ServiceMonitor logs in as this account, so Prometheus needs no right, and keeps its own token.
apiVersion: v1
kind: ServiceAccount
{{ include "gpubus.metadata" (list . "server" "gpubus-metrics") }}
automountServiceAccountToken: false
---
apiVersion: v1
kind: Secret
{{ include "gpubus.metadata" (list . "server" "gpubus-metrics") }}
  annotations: {kubernetes.io/service-account.name: gpubus-metrics}
type: kubernetes.io/service-account-token
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "gpubus.clusterMetadata" (list . "server" "gpubus-metrics") }}
rules:
  - {nonResourceURLs: [/metrics], verbs: [get]}
{{- with $readers }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
{{ include "gpubus.clusterMetadata" (list $ "server" "gpubus-metrics") }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpubus-metrics}
subjects: {{- toYaml . | nindent 2 }}
{{- end }}

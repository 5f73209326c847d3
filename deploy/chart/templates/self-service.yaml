{{- /* An upgrade with --reuse-values has no such value. */}}
{{- if dig "selfService" true .Values.rbac }}
{{- $logins := .Files.Get "files/logins.yaml" | fromYaml }}
{{- /* A Login lasts a moment, so its definition goes with the release. */}}
{{- range $logins.items }}
{{- $_ := set .metadata "labels" (include "gpubus.labels" (list $ "server") | fromYaml) }}
---
{{ toYaml . }}
{{- end }}
---
# With these two roles, people see the namespaces in which they may list pods, and no others.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "gpubus.clusterMetadata" (list . "server" "gpubus-self-service") }}
rules: {{- toYaml $logins.rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "gpubus.metadata" (list . "server" "gpubus-self-service") }}
rules:
  # Only GET, so the proxy leads neither to the webhook nor to the scheduler's routes.
  - {apiGroups: [""], resources: [services/proxy], resourceNames: ["https:gpubus:443"], verbs: [get]}
{{- if .Values.rbac.publicDiscovery }}
{{- range $kind, $metadata := dict "ClusterRole" "gpubus.clusterMetadata" "Role" "gpubus.metadata" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
{{ include $metadata (list $ "server" "gpubus-self-service") }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: gpubus-self-service}
subjects:
  - {kind: Group, name: "system:authenticated"}
{{- end }}
{{- end }}
{{- end }}

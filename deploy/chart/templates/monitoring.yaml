{{- define "gpubus.monitoringLabels" -}}
{{ include "gpubus.textMap" (merge (include "gpubus.labels" (list (first .) "server") | fromYaml) (last .)) }}
{{- end }}

{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: gpubus
  namespace: {{ quote .Release.Namespace }}
  labels: {{ include "gpubus.monitoringLabels" (list . .Values.serviceMonitor.labels) }}
spec:
  selector:
    matchLabels: {{- include "gpubus.selector" "server" | nindent 6 }}
  endpoints:
    - port: https
      scheme: https
      authorization:
        credentials: {name: gpubus-metrics, key: token}
      tlsConfig:
        serverName: gpubus.{{ .Release.Namespace }}.svc
        ca:
          secret: {name: {{ .Values.tls.serverSecret | default "gpubus-tls" | quote }}, key: ca.crt}
      interval: {{ quote .Values.serviceMonitor.interval }}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: gpubus
  namespace: {{ quote .Release.Namespace }}
  labels: {{ include "gpubus.monitoringLabels" (list . .Values.prometheusRule.labels) }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.dashboards.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: gpubus-dashboards
  namespace: {{ .Values.dashboards.namespace | default .Release.Namespace | quote }}
  labels: {{ include "gpubus.monitoringLabels" (list . .Values.dashboards.labels) }}
data:
  {{- /* The sidecar puts everyone's files in one folder. */}}
  {{- range $path, $_ := .Files.Glob "files/dashboards/*.json" }}
  gpubus-{{ base $path | trimPrefix "gpubus-" }}: {{ $.Files.Get $path | toJson }}
  {{- end }}
{{- end }}

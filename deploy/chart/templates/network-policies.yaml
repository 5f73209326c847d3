{{- /* Ingress only: the API server has no address that a chart could name. */}}
{{- if .Values.networkPolicy.enabled }}
# Nothing reaches a pod of ours, but for what follows.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "gpubus.metadata" (list . "server" "gpubus") }}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: gpubus}
  policyTypes: [Ingress]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "gpubus.metadata" (list . "server" "gpubus-server") }}
spec:
  podSelector:
    matchLabels: {{- include "gpubus.selector" "server" | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # From anywhere, for the API server's sake. This port checks its callers itself.
    - ports: [{port: {{ .Values.server.tlsPort }}}]
    {{- with .Values.networkPolicy.metricsFrom }}
    - ports: [{port: 8080}]
      from: {{- toYaml . | nindent 8 }}
    {{- end }}
{{- if .Values.kafka.enabled }}
{{- /* The second is for an earlier chart's broker, while it lasts: see broker-operator.yaml. */}}
{{- range $broker, $port := dict "broker" 9096 "kafka" 9094 }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "gpubus.metadata" (list $ $broker (print "gpubus-" $broker)) }}
spec:
  podSelector:
    matchLabels: {{- include "gpubus.selector" $broker | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: {{ $port }}}]
      from:
        {{- range list "server" "agent" "kafka" }}
        - podSelector:
            matchLabels: {{- include "gpubus.selector" . | nindent 14 }}
        {{- end }}
{{- end }}
{{- end }}
{{- end }}

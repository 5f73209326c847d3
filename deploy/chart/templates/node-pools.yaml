{{- with .Values.server.nodePools }}
# It also owns the placeholder pods, so that they go with it.
apiVersion: v1
kind: ConfigMap
{{ include "gpubus.metadata" (list $ "server" "gpubus-node-pools") }}
data:
  pools.yaml: {{ dict "nodes" . | toYaml | quote }}
{{- end }}

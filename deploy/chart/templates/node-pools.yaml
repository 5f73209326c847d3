{{- with .Values.server.nodePools }}
apiVersion: v1
kind: ConfigMap
{{ include "gpubus.metadata" (list $ "server" "gpubus-node-pools") }}
data:
  pools.yaml: {{ dict "nodes" . | toYaml | quote }}
{{- end }}

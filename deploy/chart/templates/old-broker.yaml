{{- /* What an earlier chart's broker needs until its records are copied: see broker-operator.yaml. */}}
{{- define "gpubus.oldBroker" -}}
gpubus-kafka.{{ .Release.Namespace }}.svc:9092
{{- end }}

{{- /* "up" or "down". Empty if it is gone, or there is no cluster to ask. Takes the root. */}}
{{- define "gpubus.hasOldBroker" -}}
{{- range (lookup "apps/v1" "ReplicaSet" .Release.Namespace "").items }}
{{- $ours := hasPrefix "gpubus-kafka-" .metadata.name }}
{{- if and $ours .spec.replicas (eq (first .spec.template.spec.containers).name "kafka") }}
{{- ternary "up" "down" (not (empty .status.readyReplicas)) }}
{{- end }}
{{- end }}
{{- end }}

{{- if .Values.kafka.enabled }}
{{- if eq (include "gpubus.hasOldBroker" .) "down" }}
{{- fail "the broker gpubus-kafka is not ready, so its records cannot be copied; bring it back first, or give them up with `kubectl delete deployment gpubus-kafka`" }}
{{- end }}
apiVersion: v1
kind: Service
{{ include "gpubus.metadata" (list . "kafka" "gpubus-kafka") }}
spec:
  selector: {{- include "gpubus.selector" "kafka" | nindent 4 }}
  ports:
    - {name: kafka, port: 9092, targetPort: kafka}  # The operator has no port of that name.
---
apiVersion: v1
kind: ConfigMap
{{ include "gpubus.metadata" (list . "kafka" "gpubus-kafka") }}
data:
  server.properties: |
    process.roles=broker,controller
    node.id=1
    controller.quorum.voters=1@localhost:9093
    controller.listener.names=CONTROLLER
    listeners=PLAINTEXT://:9094,CONTROLLER://localhost:9093
    advertised.listeners=PLAINTEXT://{{ include "gpubus.oldBroker" . }}
    listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT
    log.dirs=/var/lib/kafka/data/log
    offsets.topic.replication.factor=1
    auto.create.topics.enable=false
{{- $claim := lookup "v1" "PersistentVolumeClaim" .Release.Namespace "gpubus-kafka" }}
{{- if and $claim (include "gpubus.hasOldBroker" .) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
{{ include "gpubus.metadata" (list . "kafka" "gpubus-kafka") }}
  {{- include "gpubus.kept" . | nindent 2 }}
spec: {{ pick $claim.spec "accessModes" "storageClassName" "resources" | toJson }}
{{- end }}
{{- else if include "gpubus.hasOldBroker" . }}
{{- fail "this would delete the chart's broker, which holds the only copy of the accounts; upgrade with kafka.enabled=true first, and then take them to your Kafka with `gpubus accounts export` and `import`" }}
{{- end }}

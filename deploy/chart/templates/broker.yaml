{{- define "gpubus.brokerProperties" -}}
process.roles=broker,controller
node.id=1
controller.quorum.voters=1@localhost:9095
controller.listener.names=CONTROLLER
listeners=SSL://:9096,CONTROLLER://localhost:9095
advertised.listeners=SSL://{{ include "gpubus.ownBroker" . }}
listener.security.protocol.map=SSL:SSL,CONTROLLER:PLAINTEXT
inter.broker.listener.name=SSL
# The login is a certificate from the broker's own authority.
ssl.client.auth=required
ssl.keystore.type=PEM
ssl.keystore.location=/etc/gpubus/tls/keystore.pem
ssl.truststore.type=PEM
ssl.truststore.location=/etc/gpubus/tls/ca.crt
# Not the volume's root, where Kafka would trip over lost+found.
log.dirs=/var/lib/kafka/data/log
# Usage and decisions get 5 GiB each, so that they cannot fill the volume. The accounts have no limit.
log.retention.bytes={{ div 5368709120 .Values.kafka.partitions }}
log.segment.bytes=134217728
offsets.topic.replication.factor=1
# Or a client's question about a deleted topic would bring it back uncompacted.
auto.create.topics.enable=false
{{- end }}

{{- /* Java is run directly: the image's start scripts write to its root filesystem. */}}
{{- define "gpubus.brokerContainer" -}}
{{ include "gpubus.image" (list .Values.kafka.image "") }}
command:
  - java
  - -Xmx{{ .Values.kafka.heap }}
  - -XX:+ExitOnOutOfMemoryError
  - -Dlog4j2.level=INFO
  - -cp
  - /opt/kafka/libs/*
resources: {{ toJson (.Values.kafka.resources | default dict) }}
{{ include "gpubus.restrictedContainer" . }}
terminationMessagePolicy: FallbackToLogsOnError
volumeMounts:
  - {name: config, mountPath: /etc/gpubus/kafka, readOnly: true}
  - {name: tls, mountPath: /etc/gpubus/tls, readOnly: true}
  - {name: data, mountPath: /var/lib/kafka/data}
  - {name: tmp, mountPath: /tmp}
{{- end }}

{{- if .Values.kafka.enabled }}
{{- $kafka := .Values.kafka }}
{{- $properties := include "gpubus.brokerProperties" . }}
apiVersion: v1
kind: ConfigMap
{{ include "gpubus.metadata" (list . "broker" "gpubus-broker") }}
data:
  server.properties: | {{- $properties | nindent 4 }}
---
# Not a StatefulSet, whose pod would stay on a dead node until someone removed it.
apiVersion: apps/v1
kind: Deployment
{{ include "gpubus.metadata" (list . "broker" "gpubus-broker") }}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "gpubus.selector" "broker" | nindent 6 }}
  template:
    metadata:
      labels: {{- include "gpubus.labels" (list . "broker") | nindent 8 }}
      annotations: {{ include "gpubus.textMap" (merge (dict "checksum/config" (sha256sum $properties)) ($kafka.podAnnotations | default dict)) }}
    spec:
      automountServiceAccountToken: false
      {{- include "gpubus.pod" (list . $kafka) | nindent 6 }}
      securityContext: {{ include "gpubus.podSecurityContext" . }}
      initContainers:
        - name: format
          {{- include "gpubus.brokerContainer" . | nindent 10 }}
          args:
            - kafka.tools.StorageTool
            - format
            - --ignore-formatted
            - --cluster-id=Z3B1YnVzLWthZmthLTAwMQ
            - --config=/etc/gpubus/kafka/server.properties
      containers:
        - name: kafka
          {{- include "gpubus.brokerContainer" . | nindent 10 }}
          args: [kafka.Kafka, /etc/gpubus/kafka/server.properties]
          ports:
            - {name: kafka, containerPort: 9096}
          startupProbe:
            tcpSocket: {port: kafka}
            periodSeconds: 1
            failureThreshold: 600
          livenessProbe:
            tcpSocket: {port: kafka}
            timeoutSeconds: 5
            failureThreshold: 6
      volumes:
        - name: config
          configMap: {name: gpubus-broker}
        # The kubelet waits until the operator has filled it.
        - name: tls
          secret:
            secretName: gpubus-broker-tls
            defaultMode: 0440
            items: [{key: ca.crt, path: ca.crt}, {key: keystore.pem, path: keystore.pem}]
        - name: tmp
          emptyDir: {}
        - name: data
          {{- with include "gpubus.brokerClaim" . }}
          persistentVolumeClaim: {claimName: {{ quote . }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
---
apiVersion: v1
kind: Service
{{ include "gpubus.metadata" (list . "broker" "gpubus-broker") }}
spec:
  selector: {{- include "gpubus.selector" "broker" | nindent 4 }}
  ports:
    - {name: kafka, port: 9093, targetPort: kafka}
{{- end }}

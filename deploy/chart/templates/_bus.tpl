{{/* How servers and agents reach Kafka. Each takes the root. */}}

{{- define "gpubus.ownBroker" -}}
gpubus-broker.{{ .Release.Namespace }}.svc:9093
{{- end }}

{{/* As YAML, the TLS settings in the form of kafka.external.tls. */}}
{{- define "gpubus.busTls" -}}
{{- $own := dict "enabled" true "caSecret" "gpubus-broker-login" "clientSecret" "gpubus-broker-login" -}}
{{ ternary $own .Values.kafka.external.tls .Values.kafka.enabled | toYaml }}
{{- end }}

{{/* The Secret with an OAUTHBEARER token, or nothing. It is mounted, so that it can be renewed. */}}
{{- define "gpubus.busToken" -}}
{{- with .Values.kafka.external.sasl }}{{ if eq .mechanism "OAUTHBEARER" }}{{ .secret }}{{ end }}{{ end -}}
{{- end }}

{{- define "gpubus.busArgs" -}}
{{- $external := .Values.kafka.external -}}
{{- $tls := include "gpubus.busTls" . | fromYaml -}}
- {{ print "--kafka=" (join "," $external.brokers | default (include "gpubus.ownBroker" .)) | quote }}
- {{ print "--topic-prefix=" .Values.kafka.topicPrefix | quote }}
- --kafka-partitions={{ .Values.kafka.partitions }}
{{- if $tls.enabled }}
- --kafka-tls
{{- end }}
{{- if $tls.caSecret }}
- --kafka-ca-file=/etc/gpubus/kafka-ca/ca.crt
{{- end }}
{{- if $tls.clientSecret }}
- --kafka-cert-file=/etc/gpubus/kafka-client/tls.crt
- --kafka-key-file=/etc/gpubus/kafka-client/tls.key
{{- end }}
{{- with $external.sasl.mechanism }}
- --kafka-sasl-mechanism={{ . }}
{{- end }}
{{- if include "gpubus.busToken" . }}
- --kafka-sasl-token-file=/etc/gpubus/kafka-token/token
{{- end }}
{{- end }}

{{- define "gpubus.busEnv" -}}
{{- with and (not (include "gpubus.busToken" .)) .Values.kafka.external.sasl.secret }}
- name: GPUBUS_KAFKA_SASL_USERNAME
  valueFrom: {secretKeyRef: {name: {{ quote . }}, key: username}}
- name: GPUBUS_KAFKA_SASL_PASSWORD
  valueFrom: {secretKeyRef: {name: {{ quote . }}, key: password}}
{{- end }}
{{- end }}

{{- define "gpubus.busMounts" -}}
{{- $tls := include "gpubus.busTls" . | fromYaml }}
{{- if $tls.caSecret }}
- {name: kafka-ca, mountPath: /etc/gpubus/kafka-ca, readOnly: true}
{{- end }}
{{- if $tls.clientSecret }}
- {name: kafka-client, mountPath: /etc/gpubus/kafka-client, readOnly: true}
{{- end }}
{{- if include "gpubus.busToken" . }}
- {name: kafka-token, mountPath: /etc/gpubus/kafka-token, readOnly: true}
{{- end }}
{{- end }}

{{- define "gpubus.busVolumes" -}}
{{- $tls := include "gpubus.busTls" . | fromYaml }}
{{- with $tls.caSecret }}
- name: kafka-ca
  secret:
    secretName: {{ quote . }}
    items: [{key: ca.crt, path: ca.crt}]
{{- end }}
{{- with $tls.clientSecret }}
- name: kafka-client
  secret:
    secretName: {{ quote . }}
    defaultMode: 0440
    items: [{key: tls.crt, path: tls.crt}, {key: tls.key, path: tls.key}]
{{- end }}
{{- with include "gpubus.busToken" . }}
- name: kafka-token
  secret:
    secretName: {{ quote . }}
    defaultMode: 0440
    items: [{key: token, path: token}]
{{- end }}
{{- end }}

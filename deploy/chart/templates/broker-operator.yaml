{{- /*
The operator makes and renews the broker's certificates, and takes over from an earlier chart's broker.

That broker was the Deployment gpubus-kafka, with its records inside its pod. The operator has its
name and labels, so an upgrade is a rolling update: Kubernetes keeps the old pod until the
operator is ready, and that is once all of its records are copied and its last client has gone.
*/}}
{{- if .Values.kafka.enabled }}
{{- $kafka := .Values.kafka }}
apiVersion: apps/v1
kind: Deployment
{{ include "gpubus.metadata" (list . "kafka" "gpubus-kafka") }}
spec:
  replicas: 1
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  progressDeadlineSeconds: 3600  # It waits for the rollout of every agent.
  selector:
    matchLabels: {{- include "gpubus.selector" "kafka" | nindent 6 }}
  template:
    metadata:
      labels: {{- include "gpubus.labels" (list . "kafka") | nindent 8 }}
      annotations: {{ include "gpubus.textMap" $kafka.podAnnotations }}
    spec:
      serviceAccountName: gpubus-kafka
      {{- include "gpubus.pod" (list . (omit $kafka "affinity")) | nindent 6 }}
      securityContext: {{ include "gpubus.podSecurityContext" . }}
      containers:
        - name: operator
          {{- include "gpubus.image" (list .Values.image .Chart.AppVersion) | nindent 10 }}
          args:
            - broker-operator
            - --namespace={{ .Release.Namespace }}
            - --broker={{ include "gpubus.ownBroker" . }}
            - --old-broker={{ include "gpubus.oldBroker" . }}
            - --state-dir=/run/gpubus
            - --log-level={{ .Values.logLevel }}
          readinessProbe:
            exec:
              command: [sh, -c, test -f /run/gpubus/ready]
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: 10m, memory: 96Mi}
          {{- include "gpubus.restrictedContainer" . | nindent 10 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: state, mountPath: /run/gpubus}
      volumes:
        - name: state
          emptyDir: {medium: Memory}
---
apiVersion: v1
kind: ServiceAccount
{{ include "gpubus.metadata" (list . "kafka" "gpubus-kafka") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "gpubus.metadata" (list . "kafka" "gpubus-kafka") }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [gpubus-broker-tls, gpubus-broker-login]
    verbs: [get, update]
  # It deletes the broker's pod after its authority was replaced, or its node has died.
  - {apiGroups: [""], resources: [pods], verbs: [list, delete]}
---
{{ include "gpubus.binding" (list . "kafka" "gpubus-kafka" "Role" "gpubus-kafka") }}
{{- range list "gpubus-broker-tls" "gpubus-broker-login" }}
---
# The operator fills it. With no `data` here, an upgrade leaves its keys alone.
apiVersion: v1
kind: Secret
{{ include "gpubus.metadata" (list $ "kafka" .) }}
type: Opaque
{{- end }}
{{- end }}

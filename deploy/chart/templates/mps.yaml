{{- if .Values.mps.enabled }}
apiVersion: apps/v1
kind: DaemonSet
{{ include "gpubus.metadata" (list . "mps" "gpubus-mps") }}
spec:
  selector:
    matchLabels: {{- include "gpubus.selector" "mps" | nindent 6 }}
  # A restart ends the CUDA work of the node's limited containers, so an upgrade leaves it be.
  updateStrategy: {type: OnDelete}
  template:
    metadata:
      labels: {{- include "gpubus.labels" (list . "mps") | nindent 8 }}
      annotations: {{ include "gpubus.textMap" .Values.agent.podAnnotations }}
    spec:
      serviceAccountName: gpubus-agent  # For OpenShift's constraint. It gets no token.
      automountServiceAccountToken: false
      {{- include "gpubus.nodePod" (list . "share") | nindent 6 }}
      initContainers:
        # Before driver 580 every limited container has this as its /dev/shm. As a plain folder
        # of the node's /run, it could use up the room that the runtime needs.
        - name: shm
          {{- include "gpubus.image" (list .Values.image .Chart.AppVersion) | nindent 10 }}
          command: [sh, -c, 'mkdir -p /mps/shm && (mountpoint -q /mps/shm || mount -t tmpfs -o nosuid,nodev shm /mps/shm)']
          resources: {{ toJson (.Values.mps.resources | default dict) }}
          securityContext: {privileged: true}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: mps, mountPath: /mps, mountPropagation: Bidirectional}
      containers:
        - name: mps
          {{- include "gpubus.image" (list .Values.image .Chart.AppVersion) | nindent 10 }}
          args:
            - mps
            - {{ print "--mps-dir=" .Values.mps.dir | quote }}
            {{- if eq (toString .Values.mps.multiUser) "false" }}
            - --no-multi-user
            {{- end }}
            - --log-level={{ .Values.logLevel }}
          env: {{- include "gpubus.driverEnv" . | nindent 12 }}
          resources: {{ toJson (.Values.mps.resources | default dict) }}
          # The daemon starts each server as its client's user.
          securityContext: {privileged: true}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            {{- include "gpubus.mpsMounts" . | nindent 12 }}
            {{- include "gpubus.driverMounts" . | indent 12 }}
      volumes:
        {{- include "gpubus.mpsVolumes" . | nindent 8 }}
        {{- include "gpubus.driverVolumes" . | indent 8 }}
{{- end }}

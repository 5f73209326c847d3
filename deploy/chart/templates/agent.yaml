{{- $agent := .Values.agent }}
apiVersion: v1
kind: ServiceAccount
{{ include "gpubus.metadata" (list . "agent" "gpubus-agent") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "gpubus.clusterMetadata" (list . "agent" "gpubus-agent") }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [nodes], verbs: [get]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list]}
---
{{ include "gpubus.binding" (list . "agent" "gpubus-agent" "ClusterRole" "gpubus-agent") }}
{{- range $mode := list "share" "observe" }}
{{- $share := eq $mode "share" }}
{{- $mps := and $share $.Values.mps.enabled }}
{{- $plugins := print $agent.kubeletDir "/device-plugins" }}
{{- $resources := print $agent.kubeletDir "/pod-resources" }}
---
apiVersion: apps/v1
kind: DaemonSet
{{ include "gpubus.metadata" (list $ "agent" (print "gpubus-agent-" $mode)) }}
spec:
  selector:
    matchLabels:
      {{- include "gpubus.selector" "agent" | nindent 6 }}
      gpubus.io/mode: {{ $mode }}
  # An agent that exits soon after its start halts the rollout.
  minReadySeconds: 10
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: {{ toJson $agent.maxUnavailable }}}
  template:
    metadata:
      labels:
        {{- include "gpubus.labels" (list $ "agent") | nindent 8 }}
        gpubus.io/mode: {{ $mode }}
      annotations: {{ include "gpubus.textMap" $agent.podAnnotations }}
    spec:
      serviceAccountName: gpubus-agent
      {{- include "gpubus.nodePod" (list $ $mode) | nindent 6 }}
      containers:
        - name: agent
          {{- include "gpubus.image" (list $.Values.image $.Chart.AppVersion) | nindent 10 }}
          args:
            - agent
            - --node=$(NODE_NAME)
            - --mode={{ $mode }}
            - {{ print "--kubelet-dir=" $agent.kubeletDir | quote }}
            - --state-dir=/var/lib/gpubus
            - --gpushare-unit={{ $.Values.gpushare.unit }}
            - --log-level={{ $.Values.logLevel }}
            {{- if $share }}
            {{- range $agent.excludeModels }}
            - {{ print "--exclude-model=" . | quote }}
            {{- end }}
            - --slots={{ $agent.slots }}
            {{- with $agent.cdiKind }}
            - {{ print "--cdi-kind=" . | quote }}
            {{- end }}
            {{- end }}
            {{- if $mps }}
            - --mps
            - {{ print "--mps-dir=" $.Values.mps.dir | quote }}
            {{- end }}
            {{- include "gpubus.busArgs" $ | nindent 12 }}
            {{- range $agent.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            {{- include "gpubus.driverEnv" . | nindent 12 }}
            {{- if $agent.privileged }}
            - {name: NVIDIA_MIG_CONFIG_DEVICES, value: all}
            - {name: NVIDIA_MIG_MONITOR_DEVICES, value: all}
            {{- end }}
            {{- include "gpubus.busEnv" $ | indent 12 }}
          {{- if $share }}
          readinessProbe:
            exec:
              command: [test, -S, {{ print $plugins "/gpubus.sock" | quote }}]
            timeoutSeconds: 5
          {{- end }}
          resources: {{ toJson ($agent.resources | default dict) }}
          {{- if $agent.privileged }}
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          {{- else }}
          {{- include "gpubus.restrictedContainer" . | nindent 10 }}
          {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: state, mountPath: /var/lib/gpubus}
            - {name: pod-resources, mountPath: {{ quote $resources }}, readOnly: true}
            {{- if $share }}
            - {name: device-plugins, mountPath: {{ quote $plugins }}}
            {{- end }}
            {{- if $mps }}
            {{- include "gpubus.mpsMounts" $ | nindent 12 }}
            {{- end }}
            {{- include "gpubus.busMounts" $ | indent 12 }}
      volumes:
        - name: state
          hostPath: {path: {{ quote $agent.stateDir }}, type: DirectoryOrCreate}
        - name: pod-resources
          hostPath: {path: {{ quote $resources }}, type: Directory}
        {{- if $share }}
        - name: device-plugins
          hostPath: {path: {{ quote $plugins }}, type: Directory}
        {{- end }}
        {{- if $mps }}
        {{- include "gpubus.mpsVolumes" $ | nindent 8 }}
        {{- end }}
        {{- include "gpubus.busVolumes" $ | indent 8 }}
{{- end }}

{{- $agent := .Values.agent }}
{{- $checked := ne ($agent.handover | default "auto") "unchecked" }}
{{- if and (not $checked) (or $agent.runtimeSocket $agent.driverRoot) }}
{{- fail "agent.runtimeSocket and agent.driverRoot need the node's files; set agent.handover=auto" }}
{{- end }}
{{- if and $agent.driverRoot (or $agent.cdiKind (not $agent.privileged)) }}
{{- fail "with agent.driverRoot no runtime adds the cards; set agent.privileged=true, and clear agent.cdiKind" }}
{{- end }}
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
{{- $host := and $share $checked }}
{{- $plugins := $agent.devicePluginDir | default "/var/lib/kubelet/device-plugins" }}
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
      {{- if $share }}
      # It closes its node first, and serves the pods that are on their way.
      terminationGracePeriodSeconds: {{ add 50 $.Values.server.bindDeadlineSeconds }}
      initContainers:
        # As a sidecar it outlasts the agent's crashes and its closing. It must have no startup
        # probe, since it offers nothing until the agent has started.
        - name: holder
          restartPolicy: Always
          {{- include "gpubus.image" (list $.Values.image $.Chart.AppVersion) | nindent 10 }}
          command: [python, -m, gpubus.holder]
          args:
            - --state-dir=/var/lib/gpubus
            - {{ print "--device-plugin-dir=" $plugins | quote }}
            - --log-level={{ $.Values.logLevel }}
          {{- $own := dict "requests" (dict "cpu" "10m" "memory" "48Mi") "limits" (dict "memory" "128Mi") }}
          resources: {{ toJson ($agent.holderResources | default $own) }}
          {{- if $agent.privileged }}
          # Under SELinux nothing else may call the kubelet.
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          {{- else }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: state, mountPath: /var/lib/gpubus, readOnly: true}
            - {name: device-plugins, mountPath: {{ quote $plugins }}}
      {{- end }}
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
            - --holder
            - --slots={{ $agent.slots }}
            - {{ print "--device-plugin-dir=" $plugins | quote }}
            - --bind-deadline-seconds={{ $.Values.server.bindDeadlineSeconds }}
            {{- range $flag, $value := dict "cdi-kind" $agent.cdiKind "runtime-socket" $agent.runtimeSocket "driver-root" $agent.driverRoot }}
            {{- with $value }}
            - {{ print "--" $flag "=" . | quote }}
            {{- end }}
            {{- end }}
            {{- /* Under --reuse-values, an earlier chart's default of false is nobody's choice. */}}
            {{- if and (eq (toString $agent.driverLimits) "false") (hasKey $agent "holderResources") }}
            - --no-driver-limits
            {{- end }}
            {{- end }}
            {{- if $host }}
            - --host-root=/host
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
          # The file says why the node cannot hand cards over, and the kubelet makes that an event.
          readinessProbe:
            exec:
              command: [sh, -c, 'test -S "$0" && ! grep . /var/lib/gpubus/status', {{ print $plugins "/gpubus.sock" | quote }}]
            periodSeconds: 5
            timeoutSeconds: 5
          {{- end }}
          # It is written in every round, even while Kafka or the kubelet is down.
          livenessProbe:
            exec:
              command: [sh, -c, 'find /var/lib/gpubus/status -mmin -2 | grep -q .']
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ toJson ($agent.resources | default dict) }}
          {{- if $agent.privileged }}
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          {{- else }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            # nvidia-ctk runs in the node's root.
            capabilities: {drop: [ALL]{{ if $host }}, add: [SYS_CHROOT]{{ end }}}
          {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: state, mountPath: /var/lib/gpubus}
            - {name: pod-resources, mountPath: {{ quote $resources }}, readOnly: true}
            {{- if $share }}
            - {name: device-plugins, mountPath: {{ quote $plugins }}}
            {{- end }}
            {{- if $host }}
            # What is mounted below it stays writable: /run for the CDI spec, /dev for MIG's nodes.
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            {{- end }}
            {{- if $mps }}
            {{- include "gpubus.mpsMounts" $ | nindent 12 }}
            {{- end }}
            {{- include "gpubus.driverMounts" $ | indent 12 }}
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
        {{- if $host }}
        - name: host
          hostPath: {path: /, type: Directory}
        {{- end }}
        {{- if $mps }}
        {{- include "gpubus.mpsVolumes" $ | nindent 8 }}
        {{- end }}
        {{- include "gpubus.driverVolumes" $ | indent 8 }}
        {{- include "gpubus.busVolumes" $ | indent 8 }}
{{- end }}

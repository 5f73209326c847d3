{{/* What the pods on a GPU node share. Takes the root and a mode. */}}
{{- define "gpubus.nodePod" -}}
{{- $agent := (first .).Values.agent -}}
{{- $mode := last . -}}
{{ include "gpubus.pod" (list (first .) $agent) }}
hostPID: true
{{- with $agent.runtimeClassName }}
runtimeClassName: {{ quote . }}
{{- end }}
securityContext: {runAsUser: 0, runAsGroup: 0}
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions:
            - key: gpubus.io/mode
              {{- if eq $mode $agent.mode }}
              operator: NotIn
              values: [{{ ternary "observe" "share" (eq $mode "share") }}]
              {{- else }}
              operator: In
              values: [{{ $mode }}]
              {{- end }}
            # No driver is replaced, MIG mode switched or card reset while we hold the cards open.
            - {key: gpubus.io/agent, operator: NotIn, values: [paused]}
            {{- range list "container-toolkit" "gpu-feature-discovery" "client" }}
            - key: nvidia.com/gpu.deploy.{{ . }}
              operator: NotIn
              values: [paused-for-driver-upgrade, paused-for-mig-change]
            {{- end }}
{{- end }}

{{/* They make NVIDIA's runtime add the driver and every card. */}}
{{- define "gpubus.driverEnv" -}}
- {name: NVIDIA_VISIBLE_DEVICES, value: all}
- {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
{{- end }}

{{/* All that follow take the root. */}}
{{- define "gpubus.driverMounts" -}}
{{- if .Values.agent.driverRoot }}
- {name: driver, mountPath: /usr/local/nvidia, readOnly: true}
{{- end }}
{{- end }}

{{- define "gpubus.driverVolumes" -}}
{{- with .Values.agent.driverRoot }}
- name: driver
  hostPath: {path: {{ quote . }}, type: Directory}
{{- end }}
{{- end }}

{{- define "gpubus.mpsMounts" -}}
- {name: mps, mountPath: {{ quote .Values.mps.dir }}}
- {name: mps-shm, mountPath: /dev/shm}
{{- end }}

{{- define "gpubus.mpsVolumes" -}}
- name: mps
  hostPath: {path: {{ quote .Values.mps.dir }}, type: DirectoryOrCreate}
- name: mps-shm
  hostPath: {path: {{ print .Values.mps.dir "/shm" | quote }}, type: DirectoryOrCreate}
{{- end }}

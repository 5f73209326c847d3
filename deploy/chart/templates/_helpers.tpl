{{/* Takes a component. */}}
{{- define "gpubus.selector" -}}
app.kubernetes.io/name: gpubus
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* Takes the root and a component. No version, or each upgrade would restart every pod. */}}
{{- define "gpubus.labels" -}}
{{ include "gpubus.selector" (index . 1) }}
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
{{- end }}

{{/* Of an object in the release's namespace. Takes the root, a component and a name. */}}
{{- define "gpubus.metadata" -}}
metadata:
  name: {{ index . 2 }}
  namespace: {{ (first .).Release.Namespace | quote }}
  labels: {{- include "gpubus.labels" . | nindent 4 }}
{{- end }}

{{/* Of an object in no namespace. Takes the same. */}}
{{- define "gpubus.clusterMetadata" -}}
metadata:
  name: {{ index . 2 }}
  labels: {{- include "gpubus.labels" . | nindent 4 }}
{{- end }}

{{/* Takes an image's values and its default tag. */}}
{{- define "gpubus.image" -}}
{{- $image := first . -}}
{{- $version := ternary (print "@" $image.digest) (print ":" ($image.tag | default (last .))) (ne $image.digest "") -}}
image: {{ print $image.repository $version | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
{{- end }}

{{/* A map less its nulls, which Helm does not always remove. */}}
{{- define "gpubus.textMap" -}}
{{- $kept := dict -}}
{{- range $key, $value := . }}{{ if kindIs "string" $value }}{{ $_ := set $kept $key $value }}{{ end }}{{ end -}}
{{ toJson $kept }}
{{- end }}

{{/* What every pod's spec has. Takes the root and a component's values. */}}
{{- define "gpubus.pod" -}}
{{- $own := last . -}}
{{/* A Service named gpubus would otherwise set GPUBUS_PORT. */ -}}
enableServiceLinks: false
nodeSelector: {{ include "gpubus.textMap" (merge (dict) ($own.nodeSelector | default dict) (dict "kubernetes.io/os" "linux")) }}
{{- with $own.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- with $own.tolerations }}
tolerations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with $own.affinity }}
affinity: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with (first .).Values.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* Keeps replicas apart where there is room. Takes a component. */}}
{{- define "gpubus.spread" -}}
topologySpreadConstraints:
{{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
  - topologyKey: {{ . }}
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "gpubus.selector" $ | nindent 8 }}
{{- end }}
{{- end }}

{{/* OpenShift gives each namespace its own ids, and refuses the image's. Takes the root. */}}
{{- define "gpubus.podSecurityContext" -}}
{{- $context := deepCopy (.Values.podSecurityContext | default dict) -}}
{{- if .Capabilities.APIVersions.Has "security.openshift.io/v1" -}}
{{- range list "runAsUser" "runAsGroup" "fsGroup" }}{{ if eq (int (get $context .)) 65532 }}{{ $_ := unset $context . }}{{ end }}{{ end -}}
{{- end -}}
{{ toJson $context }}
{{- end }}

{{- define "gpubus.restrictedContainer" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* Takes the root, a component and a name. */}}
{{- define "gpubus.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "gpubus.metadata" . }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "gpubus.selector" (index . 1) | nindent 6 }}
{{- end }}

{{/* A volume for which the kubelet waits until the Secret has all three keys. Takes its name. */}}
{{- define "gpubus.tlsVolume" -}}
- name: tls
  secret:
    secretName: {{ quote . }}
    defaultMode: 0440
    items:
      - {key: ca.crt, path: ca.crt}
      - {key: tls.crt, path: tls.crt}
      - {key: tls.key, path: tls.key}
{{- end }}

{{/* Takes the root, a component, the binding's name, and the kind and name of a role. */}}
{{- define "gpubus.binding" -}}
{{- $kind := index . 3 -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
{{ include (ternary "gpubus.metadata" "gpubus.clusterMetadata" (eq $kind "Role")) . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ index . 4 | quote }}}
subjects:
  - {kind: ServiceAccount, name: gpubus-{{ index . 1 }}, namespace: {{ (first .).Release.Namespace | quote }}}
{{- end }}

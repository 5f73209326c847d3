{{- /* The name of the broker's claim, or nothing if it has no volume. Takes the root. */}}
{{- define "gpubus.brokerClaim" -}}
{{- $persistence := .Values.kafka.persistence -}}
{{- /* Under --reuse-values, an earlier chart's default of false is nobody's choice. */ -}}
{{- $earlier := not (hasKey $persistence "existingClaim") -}}
{{ $persistence.existingClaim | default (ternary "gpubus-broker" "" (or $persistence.enabled $earlier)) }}
{{- end }}

{{- /* Neither Helm nor Argo CD deletes an object that has these. */}}
{{- define "gpubus.kept" -}}
annotations:
  helm.sh/resource-policy: keep
  argocd.argoproj.io/sync-options: Delete=false,Prune=false
{{- end }}

{{- $name := and .Values.kafka.enabled (include "gpubus.brokerClaim" .) }}
{{- if $name }}
{{- $persistence := .Values.kafka.persistence }}
{{- $live := lookup "v1" "PersistentVolumeClaim" .Release.Namespace $name }}
{{- $class := $persistence.storageClass | default (dig "spec" "storageClassName" "" $live) }}

{{- /* With no cluster to ask, as in `helm template`, every lookup is empty. */}}
{{- if and (lookup "v1" "Namespace" "" "default") (ne (dig "status" "phase" "" $live) "Bound") }}
{{- if $persistence.existingClaim }}
{{- if not $live }}
{{- fail (printf "the claim %s/%s does not exist; create it, or clear kafka.persistence.existingClaim" .Release.Namespace $name) }}
{{- end }}
{{- else }}
{{- $found := false }}
{{- $wanted := $class }}
{{- $cause := ternary "this cluster has no default StorageClass" (printf "the StorageClass %s does not exist" $class) (not $class) }}
{{- range (lookup "storage.k8s.io/v1" "StorageClass" "" "").items }}
{{- $default := eq (dig "metadata" "annotations" "storageclass.kubernetes.io/is-default-class" "" .) "true" }}
{{- if or (eq .metadata.name $class) (and $default (not $class)) }}
{{- $wanted = .metadata.name }}
{{- $found = ne .provisioner "kubernetes.io/no-provisioner" }}
{{- $cause = printf "the StorageClass %s makes no volumes and has no free one" $wanted }}
{{- end }}
{{- end }}
{{- if not $found }}
{{- range (lookup "v1" "PersistentVolume" "" "").items }}
{{- $found = or $found (and (eq (dig "status" "phase" "" .) "Available") (eq (dig "spec" "storageClassName" "" .) $wanted)) }}
{{- end }}
{{- end }}
{{- if not $found }}
{{- fail (printf "the broker needs a volume for the accounts, but %s; name one from `kubectl get storageclass` in kafka.persistence.storageClass, or a claim in kafka.persistence.existingClaim, or use your own Kafka. To do without lasting accounts, set kafka.persistence.enabled=false, in an upgrade with --reset-then-reuse-values" $cause) }}
{{- end }}
{{- end }}
{{- end }}

{{- /* A claim that an earlier release left under another name is used as it is. */}}
{{- $owner := dig "metadata" "annotations" "meta.helm.sh/release-name" "" $live }}
{{- if and (not $persistence.existingClaim) (or (not $live) (eq $owner .Release.Name)) }}
apiVersion: v1
kind: PersistentVolumeClaim
{{ include "gpubus.metadata" (list . "broker" $name) }}
  {{- include "gpubus.kept" . | nindent 2 }}
spec:
  accessModes: [ReadWriteOnce]
  {{- with $class }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    {{- /* A claim cannot shrink, so the default size leaves that of an existing one alone. */}}
    {{- $size := dig "spec" "resources" "requests" "storage" $persistence.size $live }}
    requests: {storage: {{ ternary $size $persistence.size (eq $persistence.size "20Gi") | quote }}}
{{- end }}
{{- else if .Values.kafka.enabled }}
{{- $left := lookup "v1" "PersistentVolumeClaim" .Release.Namespace "gpubus-broker" }}
{{- if and $left (not $left.metadata.deletionTimestamp) }}
{{- fail "kafka.persistence.enabled=false would start the broker without the accounts, which are on the claim gpubus-broker; set it to true, or erase them by deleting that claim first" }}
{{- end }}
{{- end }}

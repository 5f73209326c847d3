{{- $quotas := .Values.quotas | default dict }}
{{- $wanted := $quotas.installCrds | default list }}
{{- /* An upgrade with --reuse-values has no such value. */}}
{{- if dig "installTeamCrd" true $quotas }}{{ $wanted = append $wanted "gpubus.io" }}{{ end }}
{{- range (.Files.Get "files/quotas.yaml" | fromYaml).items }}
{{- if has .spec.group $wanted }}
{{- /* Removing a definition would delete the users' own objects. */}}
{{- $_ := set .metadata "annotations" (dict "helm.sh/resource-policy" "keep" "argocd.argoproj.io/sync-options" "Prune=false,Delete=false") }}
{{- $_ := set .metadata "labels" (include "gpubus.labels" (list $ "server") | fromYaml) }}
---
{{ toYaml . }}
{{- end }}
{{- end }}

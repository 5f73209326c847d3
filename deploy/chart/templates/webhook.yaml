{{- $registration := tpl (.Files.Get "files/webhook.yaml") . | fromYaml }}
{{- $_ := set $registration.metadata "labels" (include "gpubus.labels" (list . "server") | fromYaml) }}
{{- /* Or AKS rewrites the namespaceSelector, and Helm 4's next upgrade conflicts with it. */}}
{{- $_ := set $registration.metadata "annotations" (merge (dict "admissions.enforcer/disabled" "true") ($registration.metadata.annotations | default dict)) }}
{{- with .Values.webhook.ignoredNamespaces }}
{{- $ignored := dict "key" "kubernetes.io/metadata.name" "operator" "NotIn" "values" . }}
{{- $selector := (first $registration.webhooks).namespaceSelector }}
{{- $_ := set $selector "matchExpressions" (append $selector.matchExpressions $ignored) }}
{{- end }}
{{ toYaml $registration }}

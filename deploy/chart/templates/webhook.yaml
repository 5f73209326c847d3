{{- $registration := tpl (.Files.Get "files/webhook.yaml") . | fromYaml }}
{{- $settings := include "gpubus.routing" . }}
{{- $_ := set $registration.metadata "labels" (include "gpubus.labels" (list . "server") | fromYaml) }}
{{- $_ := set $registration.metadata.annotations "gpubus.io/routing" $settings }}
{{- with .Values.webhook.ignoredNamespaces }}
{{- $ignored := dict "key" "kubernetes.io/metadata.name" "operator" "NotIn" "values" . }}
{{- range slice $registration.webhooks 0 2 }}
{{- $_ := set .namespaceSelector "matchExpressions" (append .namespaceSelector.matchExpressions $ignored) }}
{{- end }}
{{- end }}
{{ toYaml $registration }}

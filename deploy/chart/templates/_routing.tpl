{{/* The routing settings as JSON. Values kept from an older release lack the newer keys. */}}
{{- define "gpubus.routing" -}}
{{- $webhook := .Values.webhook -}}
{{- $sharing := list "gpubus.io/mode=share" -}}
{{- if eq .Values.agent.mode "share" -}}
{{- $sharing = list "gpubus.io/mode!=observe" -}}
{{- end -}}
{{- range $key, $value := .Values.agent.nodeSelector -}}
{{- if not (kindIs "invalid" $value) -}}
{{- $sharing = append $sharing (printf "%s=%v" $key $value) -}}
{{- end -}}
{{- end -}}
{{- toJson (dict
  "routing" ($webhook.routing | default "all")
  "leaveSchedulers" ($webhook.leaveSchedulers | default list)
  "resourceMap" ($webhook.resourceMap | default dict)
  "shareNodeSelector" ($webhook.shareNodeSelector | default (join "," $sharing))
  "ignoredNamespaces" ($webhook.ignoredNamespaces | default list)
  "gpushareUnit" .Values.gpushare.unit) -}}
{{- end }}

{{- define "gpubus.routingArgs" -}}
{{- $settings := include "gpubus.routing" . | fromJson -}}
- --routing={{ $settings.routing }}
- {{ print "--share-node-selector=" $settings.shareNodeSelector | quote }}
{{- range $settings.leaveSchedulers }}
- {{ print "--leave-scheduler=" . | quote }}
{{- end }}
{{- range $own, $known := $settings.resourceMap }}
- {{ print "--map-resource=" $own "=" $known | quote }}
{{- end }}
{{- end }}

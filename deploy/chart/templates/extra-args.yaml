{{- /* Flags that must agree with another object of the chart, each with the value that sets both. */}}
{{- $shared := dict
  "--bind-deadline-seconds" "server.bindDeadlineSeconds"
  "--gpushare-unit" "gpushare.unit"
  "--kafka" "kafka.external.brokers"
  "--topic-prefix" "kafka.topicPrefix"
  "--kafka-partitions" "kafka.partitions" }}
{{- $server := dict
  "--routing" "webhook.routing"
  "--leave-scheduler" "webhook.leaveSchedulers"
  "--map-resource" "webhook.resourceMap"
  "--share-node-selector" "webhook.shareNodeSelector"
  "--webhook-port" "server.tlsPort"
  "--tls-secret" "tls.serverSecret"
  "--tls-cert-file" "tls.serverSecret"
  "--tls-key-file" "tls.serverSecret"
  "--tls-ca-file" "tls.serverSecret"
  "--scheduler-common-name" "tls.schedulerCommonName"
  "--mirror-namespace" "mirror.namespace"
  "--gpushare-compat" "gpushare.compat"
  "--node-pools" "server.nodePools"
  "--enqueue-volcano-groups" "gangs.enqueueVolcanoGroups"
  "--namespace" "" "--host" "" "--port" "" "--advertise-host" "" "--no-leader-elect" "" }}
{{- $agent := dict
  "--mode" "agent.mode"
  "--kubelet-dir" "agent.kubeletDir"
  "--device-plugin-dir" "agent.devicePluginDir"
  "--state-dir" "agent.stateDir"
  "--mps" "mps.enabled"
  "--mps-dir" "mps.dir"
  "--node" "" }}
{{- range $part, $own := dict "server" $server "agent" $agent }}
{{- $kept := merge $own $shared }}
{{- range (get $.Values $part).extraArgs }}
{{- $flag := regexFind "^[^= ]*" . }}
{{- if hasKey $kept $flag }}
{{- $value := get $kept $flag }}
{{- fail (printf "%s.extraArgs sets %s, which has to agree with the rest of the chart; remove it%s" $part $flag (empty $value | ternary "" (print ", and set " $value))) }}
{{- end }}
{{- end }}
{{- end }}

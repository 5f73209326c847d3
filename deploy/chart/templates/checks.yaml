{{- /* Settings that contradict each other. The schema could refuse them, but not say why. */}}
{{- $kafka := .Values.kafka }}
{{- $external := $kafka.external }}
{{- $tls := .Values.tls }}
{{- $server := .Values.server }}

{{- if and $kafka.enabled (or $external.brokers $external.tls.enabled $external.sasl.mechanism) }}
{{- fail "kafka.external is set, but the chart's own broker is on; set kafka.enabled=false, or clear kafka.external" }}
{{- end }}
{{- if not (or $kafka.enabled $external.brokers) }}
{{- fail "kafka.enabled=false leaves no broker; list yours in kafka.external.brokers" }}
{{- end }}
{{- if and $kafka.persistence.existingClaim (not $kafka.enabled) }}
{{- fail "kafka.persistence is for the chart's own broker, which is off; clear kafka.persistence.existingClaim" }}
{{- end }}
{{- if and (or $external.tls.caSecret $external.tls.clientSecret) (not $external.tls.enabled) }}
{{- fail "kafka.external.tls names a Secret, but is off; set kafka.external.tls.enabled=true" }}
{{- end }}
{{- if ne (empty $external.sasl.mechanism) (empty $external.sasl.secret) }}
{{- fail "SASL is only partly set; give both kafka.external.sasl.mechanism and kafka.external.sasl.secret" }}
{{- end }}
{{- if ne (empty $tls.serverSecret) (empty $tls.schedulerSecret) }}
{{- fail "the server and the scheduler need certificates of one authority; give both tls.serverSecret and tls.schedulerSecret, or neither" }}
{{- end }}
{{- if and (not $tls.serverSecret) (ne $tls.schedulerCommonName "gpubus-scheduler") }}
{{- fail "tls.schedulerCommonName is for supplied certificates; leave it alone, or give tls.serverSecret and tls.schedulerSecret" }}
{{- end }}
{{- if and $server.userLabelAccounts (not $server.userLabel) }}
{{- fail "server.userLabelAccounts is set, but no label is named for them; set server.userLabel, or clear server.userLabelAccounts" }}
{{- end }}
{{- if and .Values.mirror.namespace (not .Values.mirror.enabled) }}
{{- fail "mirror.namespace is set, but the mirror is off; set mirror.enabled=true, or clear mirror.namespace" }}
{{- end }}
{{- if eq (int $server.tlsPort) 8080 }}
{{- fail "server.tlsPort=8080 is the port of the probes; choose another" }}
{{- end }}
{{- if lt (int $server.leaderLeaseSeconds) (add 3 $server.bindDeadlineSeconds) }}
{{- fail "a leader stops binding one bind deadline before its Lease ends; make server.leaderLeaseSeconds at least 3 more than server.bindDeadlineSeconds" }}
{{- end }}

{{- /* No agent could be created. With no cluster to ask, as in `helm template`, every lookup is empty. */}}
{{- $class := .Values.agent.runtimeClassName }}
{{- if and .Release.IsInstall $class (lookup "v1" "Namespace" "" "default") (not (lookup "node.k8s.io/v1" "RuntimeClass" "" $class)) }}
{{- fail (printf "the RuntimeClass %s does not exist; create it, or set agent.runtimeClassName=\"\" if the default runtime brings the driver into containers. `gpubus doctor --preflight` prints the values for this cluster" $class) }}
{{- end }}

{{- /* Share agents refuse to start beside another plugin, and every new GPU pod would then wait. */}}
{{- if and .Release.IsInstall (eq .Values.agent.mode "share") }}
{{- $observed := 0 }}
{{- range (lookup "v1" "Node" "" "").items }}
{{- if eq (dig "metadata" "labels" "gpubus.io/mode" "" .) "observe" }}{{ $observed = add1 $observed }}{{ end }}
{{- end }}
{{- range (lookup "apps/v1" "DaemonSet" "" "").items }}
{{- $nodes := dig "status" "numberReady" 0 . | int }}
{{- if and (regexMatch "(nvidia|hami|gpushare)(-gpu)?-device-plugin(-daemonset|-ds|-(small|medium|large)(-[a-z]+)?)?$" .metadata.name) (gt $nodes $observed) }}
{{- fail (printf "the device plugin %s/%s runs on %d node(s), where an agent in share mode cannot; remove it first, or set agent.mode=observe and move nodes over one by one, as docs/trial.md shows" .metadata.namespace .metadata.name $nodes) }}
{{- end }}
{{- end }}
{{- end }}

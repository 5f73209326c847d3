{{- $server := .Values.server }}
{{- $supplied := .Values.tls.serverSecret }}
apiVersion: apps/v1
kind: Deployment
{{ include "gpubus.metadata" (list . "server" "gpubus-server") }}
spec:
  replicas: {{ $server.replicas }}
  selector:
    matchLabels: {{- include "gpubus.selector" "server" | nindent 6 }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {{- include "gpubus.labels" (list . "server") | nindent 8 }}
      {{- $pools := ternary (dict) (dict "checksum/pools" (toJson $server.nodePools | sha256sum)) (empty $server.nodePools) }}
      annotations: {{ include "gpubus.textMap" (merge $pools ($server.podAnnotations | default dict)) }}
    spec:
      serviceAccountName: gpubus-server
      {{- include "gpubus.pod" (list . $server) | nindent 6 }}
      {{- include "gpubus.spread" "server" | nindent 6 }}
      securityContext: {{ include "gpubus.podSecurityContext" . }}
      terminationGracePeriodSeconds: 60  # The last server to stop removes the scheduling gates.
      containers:
        - name: server
          {{- include "gpubus.image" (list .Values.image .Chart.AppVersion) | nindent 10 }}
          args:
            - serve
            - --host=  # Every address, IPv4 and IPv6.
            - --port=8080
            - --webhook-port={{ $server.tlsPort }}
            - --namespace={{ .Release.Namespace }}
            - --leader-elect
            - --advertise-host=$(POD_IP)
            - --leader-lease-seconds={{ $server.leaderLeaseSeconds }}
            - --bind-deadline-seconds={{ $server.bindDeadlineSeconds }}
            - --gpushare-unit={{ .Values.gpushare.unit }}
            - --log-level={{ .Values.logLevel }}
            {{- with $server.policy }}
            - --policy={{ . }}
            {{- end }}
            {{- if $supplied }}
            - --tls-cert-file=/etc/gpubus/tls/tls.crt
            - --tls-key-file=/etc/gpubus/tls/tls.key
            - --tls-ca-file=/etc/gpubus/tls/ca.crt
            - {{ print "--scheduler-common-name=" .Values.tls.schedulerCommonName | quote }}
            {{- else }}
            - --tls-secret=gpubus-tls
            {{- end }}
            {{- if .Values.mirror.enabled }}
            - --mirror-namespace={{ .Values.mirror.namespace | default .Release.Namespace }}
            {{- end }}
            {{- /* With --reuse-values, an older release's values lack these keys. */}}
            - --reserve-after-seconds={{ dig "reserveAfterSeconds" 43200 $server | int }}
            - --moves-per-hour={{ dig "movesPerHour" 60 $server | int }}
            - --evacuations-per-hour={{ dig "evacuationsPerHour" 5 $server | int }}
            - --shortlist-size={{ dig "shortlistSize" 1 $server | int }}
            - --gate-over={{ dig "gateOver" 8 $server | int }}
            {{- if $server.steerPlainPods }}
            - --steer-plain-pods
            {{- end }}
            {{- if $server.nodePools }}
            - --node-pools=/etc/gpubus/pools/pools.yaml
            {{- end }}
            {{- if (.Values.gangs | default dict).enqueueVolcanoGroups }}
            - --enqueue-volcano-groups
            {{- end }}
            {{- with $server.userLabel }}
            - {{ print "--user-label=" . | quote }}
            {{- end }}
            {{- range $server.userLabelAccounts }}
            - {{ print "--user-label-account=" . | quote }}
            {{- end }}
            {{- range $server.accountLabels }}
            - {{ print "--account-label=" . | quote }}
            {{- end }}
            {{- if (.Values.quotas | default dict).lendUnguaranteed }}
            - --lend-unguaranteed
            {{- end }}
            {{- with (.Values.quotas | default dict).cardGb }}
            - --quota-card-gb={{ int . }}
            {{- end }}
            {{- if eq (toString $server.evictOverusers) "false" }}
            - --no-evict-overusers
            {{- end }}
            {{- if $server.allowScaleDown }}
            - --allow-scale-down
            {{- end }}
            {{- if .Values.gpushare.compat }}
            - --gpushare-compat
            {{- end }}
            {{- include "gpubus.routingArgs" . | nindent 12 }}
            {{- include "gpubus.busArgs" . | nindent 12 }}
            {{- range $server.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            {{- include "gpubus.busEnv" . | indent 12 }}
          ports:
            - {name: https, containerPort: {{ $server.tlsPort }}}
            - {name: metrics, containerPort: 8080}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz/webhook, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
          lifecycle:
            # The webhook fails closed, so answer until every node has dropped this endpoint.
            preStop: {sleep: {seconds: 5}}
          resources: {{ toJson ($server.resources | default dict) }}
          {{- include "gpubus.restrictedContainer" . | nindent 10 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            {{- if $supplied }}
            - {name: tls, mountPath: /etc/gpubus/tls, readOnly: true}
            {{- end }}
            {{- if $server.nodePools }}
            - {name: pools, mountPath: /etc/gpubus/pools, readOnly: true}
            {{- end }}
            {{- include "gpubus.busMounts" . | indent 12 }}
      volumes:
        {{- with $supplied }}
        {{- include "gpubus.tlsVolume" . | nindent 8 }}
        {{- end }}
        {{- if $server.nodePools }}
        - name: pools
          configMap: {name: gpubus-node-pools}
        {{- end }}
        {{- include "gpubus.busVolumes" . | indent 8 }}
---
apiVersion: v1
kind: Service
{{ include "gpubus.metadata" (list . "server" "gpubus") }}
spec:
  selector: {{- include "gpubus.selector" "server" | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: https}
    - {name: metrics, port: 8080, targetPort: metrics}
---
{{ include "gpubus.disruptionBudget" (list . "server" "gpubus-server") }}
{{- if not $supplied }}
{{- range list "gpubus-tls" "gpubus-tls-scheduler" }}
---
# The servers fill it. With no `data` here, an upgrade leaves their keys alone.
apiVersion: v1
kind: Secret
{{ include "gpubus.metadata" (list $ "server" .) }}
type: Opaque
{{- end }}
{{- end }}

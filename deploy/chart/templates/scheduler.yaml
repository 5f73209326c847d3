{{- $scheduler := .Values.scheduler }}
{{- $config := tpl (.Files.Get "files/scheduler.yaml") . }}
{{- with (.Values.gangs | default dict).schedulerAliases }}
{{- $parsed := fromYaml $config }}
{{- range . }}
{{- $_ := set $parsed "profiles" (append $parsed.profiles (dict "schedulerName" .)) }}
{{- end }}
{{- $config = toYaml $parsed }}
{{- end }}
{{- /* A managed cluster's version has a suffix that the image's tag lacks, and Argo CD gives two parts. */}}
{{- $kube := semver (regexFind "[0-9]+\\.[0-9]+(\\.[0-9]+)?" .Capabilities.KubeVersion.Version) }}
{{- $version := printf "v%d.%d.%d" $kube.Major $kube.Minor $kube.Patch }}
apiVersion: v1
kind: ConfigMap
{{ include "gpubus.metadata" (list . "scheduler" "gpubus-scheduler") }}
data:
  config.yaml: | {{- $config | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
{{ include "gpubus.metadata" (list . "scheduler" "gpubus-scheduler") }}
spec:
  replicas: {{ $scheduler.replicas }}
  selector:
    matchLabels: {{- include "gpubus.selector" "scheduler" | nindent 6 }}
  template:
    metadata:
      labels: {{- include "gpubus.labels" (list . "scheduler") | nindent 8 }}
      annotations: {{ include "gpubus.textMap" (merge (dict "checksum/config" (sha256sum $config)) ($scheduler.podAnnotations | default dict)) }}
    spec:
      serviceAccountName: gpubus-scheduler
      {{- include "gpubus.pod" (list . $scheduler) | nindent 6 }}
      {{- include "gpubus.spread" "scheduler" | nindent 6 }}
      securityContext: {{ include "gpubus.podSecurityContext" . }}
      containers:
        - name: scheduler
          {{- include "gpubus.image" (list $scheduler.image $version) | nindent 10 }}
          command: [kube-scheduler]
          args:
            - --config=/etc/gpubus/scheduler/config.yaml
            - --bind-address=0.0.0.0
            # Its own port takes tokens only, so it needs no role in kube-system.
            - --authentication-skip-lookup
            {{- range $scheduler.extraArgs }}
            - {{ quote . }}
            {{- end }}
          ports:
            - {name: https, containerPort: 10259}
          livenessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 5
          resources: {{ toJson ($scheduler.resources | default dict) }}
          {{- include "gpubus.restrictedContainer" . | nindent 10 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: config, mountPath: /etc/gpubus/scheduler, readOnly: true}
            - {name: tls, mountPath: /etc/gpubus/tls, readOnly: true}
      volumes:
        - name: config
          configMap: {name: gpubus-scheduler}
        {{- include "gpubus.tlsVolume" (.Values.tls.schedulerSecret | default "gpubus-tls-scheduler") | nindent 8 }}
---
{{ include "gpubus.disruptionBudget" (list . "scheduler" "gpubus-scheduler") }}

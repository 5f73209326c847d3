# The API server judges this by itself, so it holds while gpubus is down and delays nobody.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "gpubus.clusterMetadata" (list . "server" "gpubus") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        # A status update may carry annotations, and a Binding's are copied to its pod.
        resources: [pods, pods/status, pods/binding, bindings]
  matchConditions:
    - name: not-the-server
      expression: request.userInfo.username != 'system:serviceaccount:{{ .Release.Namespace }}:gpubus-server'
  variables:
    - name: now
      expression: object.metadata.?annotations.orValue({})
    - name: before
      expression: "oldObject == null ? {} : oldObject.metadata.?annotations.orValue({})"
  validations:
    {{- range list "gpubus.io/assignment" "gpubus.io/claim" "gpubus.io/gang-plan" "gpubus.io/gang-eviction" "gpubus.io/ungated-at" "gpubus.io/evicting" "gpubus.io/kept-age" }}
    - expression: variables.now[?'{{ . }}'] == variables.before[?'{{ . }}']
      reason: Forbidden
      message: >-
        only gpubus may set, change or remove the annotation {{ . }}; leave it out of a new
        pod, and leave it as it is on an existing one
    {{- end }}
    # Pods that HAMi or gpushare placed are counted from these.
    {{- range list "hami.io/vgpu-devices-allocated" "scheduler.framework.gpushare.allocation" "ALIYUN_COM_GPU_MEM_IDX" "ALIYUN_COM_GPU_MEM_DEV" }}
    - expression: >-
        oldObject == null || !has(oldObject.spec.nodeName)
        || variables.now[?'{{ . }}'] == variables.before[?'{{ . }}']
      reason: Forbidden
      message: the annotation {{ . }} says which card a bound pod has; leave it as it is
    {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
{{ include "gpubus.clusterMetadata" (list . "server" "gpubus") }}
spec:
  policyName: gpubus
  validationActions: [Deny]
{{- range (.Files.Get "files/people.yaml" | fromYaml).items }}
{{- $_ := set .metadata "labels" (include "gpubus.labels" (list $ "server") | fromYaml) }}
---
{{ toYaml . }}
{{- end }}

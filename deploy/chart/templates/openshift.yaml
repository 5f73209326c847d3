{{- /* The agents and MPS need the host's folders and processes, which only this constraint allows. */}}
{{- if .Capabilities.APIVersions.Has "security.openshift.io/v1" }}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "gpubus.metadata" (list . "agent" "gpubus-privileged") }}
rules:
  - apiGroups: [security.openshift.io]
    resources: [securitycontextconstraints]
    resourceNames: [privileged]
    verbs: [use]
---
{{ include "gpubus.binding" (list . "agent" "gpubus-privileged" "Role" "gpubus-privileged") }}
{{- end }}

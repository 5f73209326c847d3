# Written by `python -m deploy.chart_files`. Edit the code that it names.
items:
- apiVersion: apiextensions.k8s.io/v1
  kind: CustomResourceDefinition
  metadata:
    name: podgroups.scheduling.x-k8s.io
  spec:
    group: scheduling.x-k8s.io
    scope: Namespaced
    names:
      kind: PodGroup
      plural: podgroups
      singular: podgroup
    versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              x-kubernetes-preserve-unknown-fields: true
              properties:
                minMember: &id001
                  type: integer
                  minimum: 0
                  format: int32
                minTaskMember: &id002
                  type: object
                  additionalProperties: *id001
                scheduleTimeoutSeconds: *id001
            status:
              type: object
              x-kubernetes-preserve-unknown-fields: true
- apiVersion: apiextensions.k8s.io/v1
  kind: CustomResourceDefinition
  metadata:
    name: podgroups.scheduling.volcano.sh
  spec:
    group: scheduling.volcano.sh
    scope: Namespaced
    names:
      kind: PodGroup
      plural: podgroups
      singular: podgroup
    versions:
    - name: v1beta1
      served: true
      storage: true
      subresources:
        status: {}
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              x-kubernetes-preserve-unknown-fields: true
              properties:
                minMember: *id001
                minTaskMember: *id002
                scheduleTimeoutSeconds: *id001
                subGroupPolicy:
                  type: array
                  items:
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  description: Kept as it is written.
            status:
              type: object
              x-kubernetes-preserve-unknown-fields: true

# Written by `python -m deploy.chart_files`. Edit the code that it names.
items:
- apiVersion: apiextensions.k8s.io/v1
  kind: CustomResourceDefinition
  metadata:
    name: elasticquotas.nos.nebuly.com
  spec:
    group: nos.nebuly.com
    scope: Namespaced
    names:
      kind: ElasticQuota
      plural: elasticquotas
      shortNames:
      - eq
      - eqs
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
              properties:
                min:
                  type: object
                  additionalProperties:
                    x-kubernetes-int-or-string: true
                max:
                  type: object
                  additionalProperties:
                    x-kubernetes-int-or-string: true
            status:
              type: object
              properties:
                used:
                  type: object
                  additionalProperties:
                    x-kubernetes-int-or-string: true
- apiVersion: apiextensions.k8s.io/v1
  kind: CustomResourceDefinition
  metadata:
    name: compositeelasticquotas.nos.nebuly.com
  spec:
    group: nos.nebuly.com
    scope: Namespaced
    names:
      kind: CompositeElasticQuota
      plural: compositeelasticquotas
      shortNames:
      - ceq
      - ceqs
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
              properties:
                min:
                  type: object
                  additionalProperties:
                    x-kubernetes-int-or-string: true
                max:
                  type: object
                  additionalProperties:
                    x-kubernetes-int-or-string: true
                namespaces:
                  type: array
                  minItems: 1
                  items:
                    type: string
            status:
              type: object
              properties:
                used:
                  type: object
                  additionalProperties:
                    x-kubernetes-int-or-string: true
- apiVersion: apiextensions.k8s.io/v1
  kind: CustomResourceDefinition
  metadata:
    name: elasticquotas.scheduling.x-k8s.io
  spec:
    group: scheduling.x-k8s.io
    scope: Namespaced
    names:
      kind: ElasticQuota
      plural: elasticquotas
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
              properties:
                min:
                  type: object
                  additionalProperties:
                    x-kubernetes-int-or-string: true
                max:
                  type: object
                  additionalProperties:
                    x-kubernetes-int-or-string: true
            status:
              type: object
              properties:
                used:
                  type: object
                  additionalProperties:
                    x-kubernetes-int-or-string: true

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
- apiVersion: apiextensions.k8s.io/v1
  kind: CustomResourceDefinition
  metadata:
    name: teams.gpubus.io
  spec:
    group: gpubus.io
    scope: Cluster
    names:
      kind: Team
      plural: teams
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
                parent:
                  type: string
                  description: The name of the Team that it is part of.
                  pattern: ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*)?$
                  maxLength: 253
                namespaces:
                  type: array
                  items:
                    type: string
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                    maxLength: 63
                  description: Those whose pods are its own.
                  maxItems: 10000
                guarantee:
                  type: object
                  description: 'Cards by model, such as H100: 2.5. "*" is so many more of any model.'
                  additionalProperties:
                    type: number
                    minimum: 0
                    maximum: 1000000
                  maxProperties: 64
                limit:
                  type: object
                  description: The most cards by model. "*" bounds all together. There is none by default.
                  additionalProperties:
                    type: number
                    minimum: 0
                    maximum: 1000000
                  maxProperties: 64
                weight:
                  type: number
                  description: Its part of the surplus. The default is 1.
                  minimum: 0
                  maximum: 1000000
                minRuntime:
                  description: Younger jobs are no victims, such as 30m. Children inherit it.
                  x-kubernetes-int-or-string: true
                  pattern: ^(0|([0-9]{1,9}(\.[0-9]{1,9})?(ms|s|m|h|d)){1,4})$
                  x-kubernetes-validations:
                  - rule: type(self) == string || self == 0
                    message: add a unit, as in 90s or 30m
                windows:
                  type: array
                  items:
                    type: object
                    properties:
                      from:
                        type: string
                        description: When it opens, such as 2027-03-04T08:00:00Z.
                        format: date-time
                      until:
                        type: string
                        description: When it closes.
                        format: date-time
                      guarantee:
                        type: object
                        description: These replace the guarantee's amounts of the same keys.
                        additionalProperties:
                          type: number
                          minimum: 0
                          maximum: 1000000
                        maxProperties: 64
                    required:
                    - from
                    - until
                    - guarantee
                    x-kubernetes-validations:
                    - rule: self.until > self.from
                      message: write an until that is later than from
                  description: Spans with another guarantee.
                  maxItems: 256
            status:
              type: object
              properties:
                usedCards:
                  type: number
                  description: Booked by it and by the teams below it.
                used:
                  type: object
                  description: The same by card model.
                  additionalProperties:
                    type: number
                guarantee:
                  type: object
                  description: As it holds now, with open windows and the children's sum.
                  additionalProperties:
                    type: number
                limit:
                  type: object
                  description: As it holds now.
                  additionalProperties:
                    type: number
                conditions:
                  type: array
                  items:
                    type: object
                    properties:
                      type:
                        type: string
                      status:
                        type: string
                      reason:
                        type: string
                      message:
                        type: string
                      lastTransitionTime:
                        type: string
                        description: When the status last changed.
                        format: date-time
                      observedGeneration:
                        type: integer
                  description: Valid is False while something is wrong, and says what.
      additionalPrinterColumns:
      - name: PARENT
        type: string
        jsonPath: .spec.parent
      - name: GUARANTEE
        type: string
        jsonPath: .status.guarantee
      - name: LIMIT
        type: string
        jsonPath: .status.limit
      - name: USED
        type: number
        jsonPath: .status.usedCards
      - name: NAMESPACES
        type: string
        jsonPath: .spec.namespaces
        priority: 1
      - name: VALID
        type: string
        jsonPath: .status.conditions[?(@.type=="Valid")].status
      - name: AGE
        type: date
        jsonPath: .metadata.creationTimestamp
      - name: PROBLEMS
        type: string
        jsonPath: .status.conditions[?(@.type=="Valid")].message
        priority: 1
- apiVersion: apiextensions.k8s.io/v1
  kind: CustomResourceDefinition
  metadata:
    name: queues.scheduling.run.ai
  spec:
    group: scheduling.run.ai
    scope: Cluster
    names:
      kind: Queue
      plural: queues
    versions:
    - name: v2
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
                parentQueue:
                  type: string
                resources:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                  properties:
                    gpu:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      properties:
                        quota:
                          type: number
                        limit:
                          type: number
                        overQuotaWeight:
                          type: number
                priority:
                  type: integer
                preemptMinRuntime:
                  type: string
                reclaimMinRuntime:
                  type: string
            status:
              type: object
              x-kubernetes-preserve-unknown-fields: true
      additionalPrinterColumns:
      - name: PARENT
        type: string
        jsonPath: .spec.parentQueue
      - name: QUOTA
        type: number
        jsonPath: .spec.resources.gpu.quota
      - name: LIMIT
        type: number
        jsonPath: .spec.resources.gpu.limit
      - name: VALID
        type: string
        jsonPath: .status.conditions[?(@.type=="Valid")].status
      - name: AGE
        type: date
        jsonPath: .metadata.creationTimestamp
      - name: PROBLEMS
        type: string
        jsonPath: .status.conditions[?(@.type=="Valid")].message
        priority: 1

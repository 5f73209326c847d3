# Written by `python -m deploy.chart_files`. Edit the code that it names.
items:
- apiVersion: apiextensions.k8s.io/v1
  kind: CustomResourceDefinition
  metadata:
    name: gpunodes.resources.scheduler.caden2016.github.io
  spec:
    group: resources.scheduler.caden2016.github.io
    scope: Namespaced
    names:
      kind: GpuNode
      plural: gpunodes
      listKind: GpuNodeList
      singular: gpunode
    versions:
    - name: v1
      served: true
      storage: true
      subresources:
        status: {}
      schema:
        openAPIV3Schema:
          type: object
          properties:
            apiVersion:
              type: string
            kind:
              type: string
            metadata:
              type: object
            spec:
              type: object
              properties:
                device_infos:
                  type: object
                  description: The node's cards, by UUID.
                  additionalProperties:
                    type: object
                    properties:
                      device_id:
                        type: string
                        description: The card's UUID.
                      device_brand:
                        type: string
                      device_model:
                        type: string
                        description: The name that NVML gives.
                      device_busid:
                        type: string
                        description: The PCI bus id.
                      device_node:
                        type: string
                device_models:
                  type: object
                  description: The cards of each model, in lower case.
                  additionalProperties:
                    type: array
                    items:
                      type: string
                    description: UUIDs.
                device_busy:
                  type: array
                  items:
                    type: string
                  description: The UUIDs of the cards of which any part is booked.
                report_time:
                  type: string
                  description: When this spec last changed.
                  format: date-time
              required:
              - device_busy
            status:
              type: object
              properties:
                node:
                  type: string
                  description: The node's name.
                health:
                  type: string
                  description: True while the node's agent reports, and otherwise False.
                message:
                  type: string
                  description: Why the health is as it is.
                last_health_time:
                  type: string
                  description: When the health last became True, or stopped being so.
                  format: date-time
                last_transition_time:
                  type: string
                  description: When the health last changed.
                  format: date-time
      additionalPrinterColumns:
      - name: HEATH
        type: string
        jsonPath: .status.health
      - name: LastHealthyTime
        type: string
        jsonPath: .status.last_health_time
      - name: LastTransitionTime
        type: string
        jsonPath: .status.last_transition_time
      - name: MESSAGE
        type: string
        jsonPath: .status.message
      - name: AGE
        type: date
        jsonPath: .metadata.creationTimestamp
      - name: BUSY
        type: string
        jsonPath: .spec.device_busy
        priority: 1
- apiVersion: apiextensions.k8s.io/v1
  kind: CustomResourceDefinition
  metadata:
    name: gpupods.resources.scheduler.caden2016.github.io
  spec:
    group: resources.scheduler.caden2016.github.io
    scope: Namespaced
    names:
      kind: GpuPod
      plural: gpupods
      listKind: GpuPodList
      singular: gpupod
    versions:
    - name: v1
      served: true
      storage: true
      subresources:
        status: {}
      schema:
        openAPIV3Schema:
          type: object
          properties:
            apiVersion:
              type: string
            kind:
              type: string
            metadata:
              type: object
            spec:
              type: object
              properties:
                pod_name:
                  type: string
                pod_namespace:
                  type: string
                node_name:
                  type: string
                containers_device:
                  type: array
                  items:
                    type: object
                    properties:
                      container_name:
                        type: string
                      device_info:
                        type: array
                        items:
                          type: object
                          properties:
                            device_id:
                              type: string
                              description: The card's UUID.
                            device_brand:
                              type: string
                            device_model:
                              type: string
                              description: The name that NVML gives.
                            device_busid:
                              type: string
                              description: The PCI bus id.
                            device_node:
                              type: string
                        description: The container's cards.
                  description: The containers that have cards.
            status:
              type: object
              properties:
                last_changed_time:
                  type: string
                  description: When the spec last changed.
      additionalPrinterColumns:
      - name: NAMESPACE
        type: string
        jsonPath: .spec.pod_namespace
      - name: PODNAME
        type: string
        jsonPath: .spec.pod_name
      - name: NODE
        type: string
        jsonPath: .spec.node_name
      - name: UPDATE
        type: string
        jsonPath: .status.last_changed_time
      - name: GPU
        type: string
        jsonPath: .spec.containers_device[0].device_info[0].device_id
        priority: 1

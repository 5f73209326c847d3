# One queue for shares and MIG instances, and one for whole cards. They need config.yaml: see
# docs/kueue.md. A job names its queue with the label kueue.x-k8s.io/queue-name.
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ResourceFlavor
metadata: {name: gpubus}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ClusterQueue
metadata: {name: shares}
spec:
  namespaceSelector: {}
  resourceGroups:
    - coveredResources:
        - cpu
        - memory
        - nvidia.com/gpu
        - nvidia.com/total-gpumem
        - nvidia.com/total-gpucores
        - nvidia.com/mig-1g.10gb
      flavors:
        - name: gpubus
          resources:
            - {name: cpu, nominalQuota: 128}
            - {name: memory, nominalQuota: 1Ti}
            # It has to be covered, but here it counts shares, so it is no useful limit.
            - {name: nvidia.com/gpu, nominalQuota: 100000}
            - {name: nvidia.com/total-gpumem, nominalQuota: 324316}  # MiB: four H100s.
            - {name: nvidia.com/total-gpucores, nominalQuota: 400}
            - {name: nvidia.com/mig-1g.10gb, nominalQuota: 7}  # One for each profile in use.
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ClusterQueue
metadata: {name: cards}
spec:
  namespaceSelector: {}
  resourceGroups:
    - coveredResources: [cpu, memory, nvidia.com/gpu]
      flavors:
        - name: gpubus
          resources:
            - {name: cpu, nominalQuota: 128}
            - {name: memory, nominalQuota: 1Ti}
            - {name: nvidia.com/gpu, nominalQuota: 4}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: LocalQueue
metadata: {name: shares}
spec: {clusterQueue: shares}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: LocalQueue
metadata: {name: cards}
spec: {clusterQueue: cards}

# A mixed workload for the default nodes of `gpubus up`. Each part is written for another system.
# The sim.gpubus.io annotations say how much the simulated pods use.
---
# NVIDIA's plugin and nvidia-gpu-scheduler: a whole card, chosen by model.
apiVersion: batch/v1
kind: Job
metadata: {name: train}
spec:
  template:
    metadata:
      annotations:
        nvidia.com/gpu.model: Tesla V100-SXM2-32GB
        sim.gpubus.io/memory-percent: "92"
        sim.gpubus.io/load-percent: "97"
    spec:
      restartPolicy: Never
      containers:
        - name: main
          image: busybox
          command: [sleep, "3600"]
          resources: {limits: {nvidia.com/gpu: 1}}
---
# gpushare: GiB of one card.
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: embed}
spec:
  replicas: 5
  podManagementPolicy: Parallel
  selector: {matchLabels: {app: embed}}
  template:
    metadata:
      labels: {app: embed}
      annotations:
        sim.gpubus.io/memory-percent: "80"
        sim.gpubus.io/load-percent: "20"
    spec:
      nodeSelector: {topology.kubernetes.io/zone: east}
      containers:
        - name: main
          image: busybox
          resources: {limits: {aliyun.com/gpu-mem: 4}}
---
# HAMi: memory and compute, on a kind of card.
apiVersion: apps/v1
kind: Deployment
metadata: {name: llm}
spec:
  replicas: 2
  selector: {matchLabels: {app: llm}}
  template:
    metadata:
      labels: {app: llm}
      annotations:
        nvidia.com/use-gputype: H100
        sim.gpubus.io/memory-percent: "90"
        sim.gpubus.io/load-percent: "35"
    spec:
      containers:
        - name: main
          image: busybox
          resources:
            limits: {nvidia.com/gpu: 1, nvidia.com/gpumem: 30Gi, nvidia.com/gpucores: 40}
---
# An init container and the main one never run together, so this books 16 GiB, not 24.
apiVersion: v1
kind: Pod
metadata:
  name: notebook
  annotations:
    nvidia.com/use-gputype: A10
    sim.gpubus.io/memory-percent: "10"
    sim.gpubus.io/load-percent: "0"
spec:
  initContainers:
    - name: warm-up
      image: busybox
      resources: {limits: {nvidia.com/gpumem: 16Gi}}
  containers:
    - name: main
      image: busybox
      resources: {limits: {nvidia.com/gpumem: 8Gi}}

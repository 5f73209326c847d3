# Two PyTorch workers with a whole T4 each. They start together or not at all: see docs/gangs.md.
# Put in your own image, script and model of card.
apiVersion: batch/v1
kind: Job
metadata: {name: resnet}
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  template:
    metadata:
      labels:
        pod-group.scheduling.sigs.k8s.io/name: resnet
        pod-group.scheduling.sigs.k8s.io/min-available: "2"
      annotations:
        nvidia.com/use-gputype: T4
        # Only the simulated nodes of `gpubus up` read these.
        sim.gpubus.io/run-seconds: "3600"
        sim.gpubus.io/memory-percent: "90"
        sim.gpubus.io/load-percent: "95"
    spec:
      subdomain: resnet
      restartPolicy: Never
      containers:
        - name: worker
          image: example.com/resnet
          command:
            - sh
            - -c
            - torchrun --nnodes=2 --node-rank=$JOB_COMPLETION_INDEX --master-addr=resnet-0.resnet train.py
          resources:
            limits: {nvidia.com/gpu: 1}
---
# It gives the workers the names by which they find each other.
apiVersion: v1
kind: Service
metadata: {name: resnet}
spec:
  clusterIP: None
  selector: {batch.kubernetes.io/job-name: resnet}

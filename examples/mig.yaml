# Two replicas, each in a MIG instance of its own, which is made for it: see docs/mig.md.
# It needs a card in MIG mode. To try it, run: gpubus up --nodes examples/nodes/mig.yaml
apiVersion: apps/v1
kind: Deployment
metadata: {name: isolated}
spec:
  replicas: 2
  selector: {matchLabels: {app: isolated}}
  template:
    metadata:
      labels: {app: isolated}
    spec:
      containers:
        - name: main
          image: nvidia/cuda:12.8.1-base-ubuntu24.04
          command: [sh, -c, nvidia-smi -L && sleep infinity]
          resources:
            limits: {nvidia.com/mig-1g.10gb: 1}

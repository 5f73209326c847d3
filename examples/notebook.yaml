# JupyterLab on 8 GiB and a quarter of the compute of one GPU. Its token is in the pod's log.
# Open it with `kubectl port-forward service/jupyter 8888`. Add a volume to keep your work.
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: jupyter}
spec:
  serviceName: jupyter
  selector: {matchLabels: {app: jupyter}}
  template:
    metadata:
      labels: {app: jupyter}
    spec:
      enableServiceLinks: false  # The Service below would set JUPYTER_PORT, which Jupyter reads.
      containers:
        - name: jupyter
          image: quay.io/jupyter/pytorch-notebook:cuda12-latest
          ports: [{name: http, containerPort: 8888}]
          resources:
            limits: {nvidia.com/gpumem: 8192, nvidia.com/gpucores: 25}
---
apiVersion: v1
kind: Service
metadata: {name: jupyter}
spec:
  selector: {app: jupyter}
  ports: [{name: http, port: 8888}]

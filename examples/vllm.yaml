# Two vLLM servers, each on 45% of a different GPU. `gpubus serving` lists them.
apiVersion: apps/v1
kind: Deployment
metadata: {name: vllm}
spec:
  replicas: 2
  selector: {matchLabels: {app: vllm}}
  template:
    metadata:
      labels: {app: vllm}
    spec:
      enableServiceLinks: false  # The Service below would set VLLM_PORT, which vLLM reads.
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.11.0
          args:
            - --model=Qwen/Qwen2.5-1.5B-Instruct
            - --max-model-len=8192
            # vLLM takes this part of the whole card, so keep it a little under the share.
            - --gpu-memory-utilization=0.40
          ports: [{name: http, containerPort: 8000}]
          readinessProbe: {httpGet: {path: /health, port: http}}
          resources:
            limits: {nvidia.com/gpumem-percentage: 45}
---
apiVersion: v1
kind: Service
metadata: {name: vllm}
spec:
  selector: {app: vllm}
  ports: [{name: http, port: 8000}]

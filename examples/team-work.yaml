# Four shares that fill one H100. Apply it with -n vision or -n speech, after team-quotas.yaml.
apiVersion: apps/v1
kind: Deployment
metadata: {name: work}
spec:
  replicas: 4
  selector: {matchLabels: {app: work}}
  template:
    metadata:
      labels: {app: work}
      annotations: {nvidia.com/use-gputype: H100}
    spec:
      containers:
        - name: main
          image: busybox
          command: [sleep, infinity]
          resources:
            limits: {nvidia.com/gpumem: 20000}

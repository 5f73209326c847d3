# Two teams, each sure of 40,000 MiB of GPU memory. Either may borrow what the other leaves
# unused, up to 80,000 MiB in all, and loses it when the owner wants it: see docs/quota.md.
---
apiVersion: v1
kind: Namespace
metadata: {name: speech}
---
apiVersion: scheduling.x-k8s.io/v1alpha1
kind: ElasticQuota
metadata: {name: budget, namespace: speech}
spec:
  min: {nvidia.com/gpumem: 40000}
  max: {nvidia.com/gpumem: 80000}
---
apiVersion: v1
kind: Namespace
metadata: {name: vision}
---
apiVersion: scheduling.x-k8s.io/v1alpha1
kind: ElasticQuota
metadata: {name: budget, namespace: vision}
spec:
  min: {nvidia.com/gpumem: 40000}
  max: {nvidia.com/gpumem: 80000}

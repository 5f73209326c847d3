# A department of two teams, for the nodes of `gpubus up`. What one leaves unused is lent, and
# comes back when it asks: see docs/teams.md. `kubectl get teams` shows how they stand.
---
apiVersion: v1
kind: Namespace
metadata: {name: search}
---
apiVersion: v1
kind: Namespace
metadata: {name: robots}
---
# With no guarantee of its own, it has the sum of its children's.
apiVersion: gpubus.io/v1alpha1
kind: Team
metadata: {name: research}
spec:
  minRuntime: 1m
---
apiVersion: gpubus.io/v1alpha1
kind: Team
metadata: {name: search}
spec:
  parent: research
  namespaces: [search]
  guarantee: {H100: 0.5, T4: 1}
  weight: 2
---
apiVersion: gpubus.io/v1alpha1
kind: Team
metadata: {name: robots}
spec:
  parent: research
  namespaces: [robots]
  guarantee: {H100: 0.5}
  limit: {"*": 3}

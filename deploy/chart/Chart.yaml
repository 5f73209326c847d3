apiVersion: v2
name: gpubus
description: Shares NVIDIA GPUs between Kubernetes pods, without ever over-booking a card
type: application
version: 0.1.0
appVersion: "0.1.0"
# Before 1.31, kube-scheduler has no /readyz, and the kubelet fails a pod whose init container
# asks for nvidia.com/gpumem. `make test-oldest` runs the version named here.
kubeVersion: ">=1.31.0-0"

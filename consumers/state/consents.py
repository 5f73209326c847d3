"""The running pods that may be evicted when idle, or moved. It is empty unless some opt in."""

from collections.abc import Mapping
from math import inf

from consumers.state.pods import GpuPod
from pipeline.consent import UNSAID, Consent


class Consents:
    def __init__(self, pods: Mapping[str, GpuPod]) -> None:
        self._pods = pods
        self._namespaces: dict[str, Consent] = {}
        self.reclaimable: dict[str, float] = {}
        """By UID, after how many idle seconds."""
        self.movable: set[str] = set()

    def namespace_seen(self, name: str, consent: Consent) -> None:
        if consent == self._namespaces.get(name, UNSAID):
            return
        if consent == UNSAID:
            del self._namespaces[name]
        else:
            self._namespaces[name] = consent
        for pod in self._pods.values():
            if pod.namespace == name:
                self.pod_seen(pod)

    def pod_seen(self, pod: GpuPod) -> None:
        self.forget(pod.uid)
        if pod.node and (pod.consent is not UNSAID or pod.namespace in self._namespaces):
            idle_s, movable = pod.consent.within(self._namespaces.get(pod.namespace, UNSAID))
            if idle_s is not None and idle_s < inf:
                self.reclaimable[pod.uid] = idle_s
            if movable:
                self.movable.add(pod.uid)

    def forget(self, uid: str) -> None:
        self.reclaimable.pop(uid, None)
        self.movable.discard(uid)

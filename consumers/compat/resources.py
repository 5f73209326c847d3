"""The view as nvidia-gpu-scheduler's GpuNode and GpuPod, short of their timestamps."""

import hashlib
from collections.abc import Iterable
from typing import Any, NamedTuple

from consumers.compat.crds import API_VERSION
from consumers.state.changes import Changes
from consumers.state.ledger import Charge, Stage
from consumers.state.refusals import Refusal
from consumers.state.view import View
from consumers.watch.table import Source, pods_on
from pipeline.events import Card
from pipeline.request import GPU_RESOURCE
from pipeline.slices import batches, sliced

NODE_LABEL = "nvidia-gpu-scheduler.node"
_LONGEST_NAME, _LONGEST_LABEL = 253, 63

Json = dict[str, Any]


class Resource(NamedTuple):
    kind: str
    name: str
    labels: dict[str, str]
    spec: Json
    status: Json

    @property
    def healthy(self) -> bool:
        return self.status.get("health") == "True"

    def manifest(self, namespace: str, now: str) -> Json:
        """The object to store, with every timestamp at `now`."""
        spec, status = self.spec, self.status
        if self.kind == "GpuPod":
            status = {"last_changed_time": now}
        else:
            spec, status = spec | {"report_time": now}, status | {"last_transition_time": now}
            if self.healthy:
                status["last_health_time"] = now
        labels = {"labels": self.labels} if self.labels else {}
        return {
            "apiVersion": API_VERSION,
            "kind": self.kind,
            "metadata": {"name": self.name, "namespace": namespace} | labels,
            "spec": spec,
            "status": status,
        }


def spare_name(prefix: str, key: str) -> str:
    """A name for an object whose usual one is taken or too long."""
    return f"{prefix}.{hashlib.sha256(key.encode()).hexdigest()[:24]}"


class GpuNodes(Source[Resource]):
    def everything(self) -> Iterable[str]:
        return self.view.names()

    def touched(self, changes: Changes) -> Iterable[str]:
        return changes.nodes

    def render(self, group: str) -> dict[str, Resource]:
        if not self.view.has_node(group):
            return {}
        node = self.view.node(group)
        if node.refusal is Refusal.NO_AGENT:
            return {}
        models: dict[str, list[str]] = {}
        for card in sorted((state.card for state in node.cards), key=lambda card: card.uuid):
            models.setdefault(card.model.strip().lower(), []).append(card.uuid)
        spec = {
            "device_infos": {state.card.uuid: _device(state.card, group) for state in node.cards},
            "device_models": models,
            # Clients take every other card to be free.
            "device_busy": sorted(s.card.uuid for s in node.cards if s.pods or not s.in_service),
        }
        status = {
            "node": group,
            "health": str(node.alive and node.refusal is not Refusal.BUS_OUTAGE),
            "message": str(node.refusal or "GPU agent reports"),
        }
        return {group: Resource("GpuNode", group, {}, spec, status)}


class GpuPods(Source[Resource]):
    """A group is the pods that want one name, as `a-b/c` and `a/b-c` do. The oldest gets it."""

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._group_of: dict[str, str] = {}
        self._groups: dict[str, set[str]] = {}

    def everything(self) -> Iterable[str]:
        return self._regroup(self.view.pods)

    async def groups(self) -> list[str]:
        async for uids in sliced(batches(list(self.view.pods))):
            self._regroup(uids)
        return list(self._groups)

    def touched(self, changes: Changes) -> Iterable[str]:
        return self._regroup(changes.pods | pods_on(self.view, changes.nodes))

    def render(self, group: str) -> dict[str, Resource]:
        pods = filter(None, map(self.view.pods.get, self._groups.get(group, ())))
        # Of two pods with one key, the older has gone, and we have yet to hear of it.
        latest = {pod.key: pod for pod in sorted(pods, key=lambda pod: (pod.created, pod.uid))}
        rendered: dict[str, Resource] = {}
        for key, pod in latest.items():
            charge = self.view.ledger.get(pod.uid)
            if charge is None or charge.stage is not Stage.BOOKED:
                continue
            # A spare name has no hyphen, so it is no other pod's usual one.
            name = spare_name("pod", key) if rendered or len(group) > _LONGEST_NAME else group
            labels = {NODE_LABEL: charge.node} if len(charge.node) <= _LONGEST_LABEL else {}
            spec: Json = {"pod_name": pod.name, "pod_namespace": pod.namespace}
            spec["node_name"] = charge.node
            if containers := self._containers(charge):
                spec["containers_device"] = containers
            rendered[name] = Resource("GpuPod", name, labels, spec, {})
        return rendered

    def _regroup(self, uids: Iterable[str]) -> set[str]:
        touched = set()
        for uid in uids:
            if pod := self.view.pods.get(uid):
                if pod.node:
                    group = self._group_of[uid] = f"{pod.namespace}-{pod.name}"
                    self._groups.setdefault(group, set()).add(uid)
                    touched.add(group)
            elif left := self._group_of.pop(uid, None):
                self._groups[left].remove(uid)
                if not self._groups[left]:
                    del self._groups[left]
                touched.add(left)
        return touched

    def _containers(self, charge: Charge) -> list[Json]:
        cards = {card.uuid: card for card in self.view.cards(charge.node)}
        given: dict[str, Iterable[str]] = {}
        if charge.assignment and charge.loads:
            for container, shares in charge.assignment.containers.items():
                given[container] = dict.fromkeys(share.uuid for share in shares)
        elif (facts := self.view.facts(charge.node)) and facts.resources:  # The kubelet chose.
            for pod in facts.resources.pods:
                if f"{pod.namespace}/{pod.name}" == charge.pod:
                    own = (each for each in pod.containers if each.resource == GPU_RESOURCE)
                    given = {each.name: each.device_ids for each in own}
        return [
            {"container_name": container, "device_info": devices}
            for container, uuids in given.items()
            if (devices := [_device(cards[uuid], charge.node) for uuid in uuids if uuid in cards])
        ]


def _device(card: Card, node: str) -> Json:
    device = {"device_id": card.uuid, "device_model": card.model, "device_node": node}
    return device | {"device_busid": card.bus_id} if card.bus_id else device

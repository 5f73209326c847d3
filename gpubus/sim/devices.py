"""The device manager of a simulated kubelet, with its pod-resources service."""

from collections.abc import Sequence
from dataclasses import dataclass

from agents.admission import Booking, Loads, check_booking
from agents.errors import HandoverError
from agents.pod_resources import LIST, wire
from pipeline.events import Card, Mode
from pipeline.kube.objects import Pod
from pipeline.manifests import GpushareUnit, read_request
from pipeline.request import GPU_RESOURCE, RequestError


class AdmissionError(Exception):
    """The pod cannot be given its devices, which for a kubelet is final."""


@dataclass(eq=False)
class DeviceManager:
    """In `share` mode it makes the agent's own check of each booking.

    In `observe` mode it hands out the first free cards, knowing nothing of their models.
    """

    mode: Mode
    cards: Sequence[Card]
    slots_per_card: int
    gpushare_unit: GpushareUnit = "GiB"

    def __post_init__(self) -> None:
        self._cards = {card.uuid: card for card in self.cards}
        self._loads: dict[str, Loads] = {}
        slots = [str(slot) for slot in range(len(self.cards) * self.slots_per_card)]
        self.devices = list(self._cards) if self.mode == "observe" else slots
        self._pods: dict[str, tuple[Pod, dict[str, list[str]]]] = {}

    def admit(self, pod: Pod) -> Booking | None:
        """Returns the booking that it has accepted, in `share` mode."""
        try:
            request = read_request(pod, self.gpushare_unit)
            booking = None
            if request and self.mode == "share":
                booking = check_booking(pod, self._cards, self._loads.values(), self.gpushare_unit)
        except (RequestError, HandoverError) as error:
            raise AdmissionError(str(error)) from error
        if request is None:
            return None
        taken = {d for _, given in self._pods.values() for ids in given.values() for d in ids}
        free = [device for device in self.devices if device not in taken]
        if request.peak_count > len(free):
            raise AdmissionError(f"{GPU_RESOURCE}: {request.peak_count} wanted, {len(free)} free")
        ids = iter(free)
        init_only = {c.name for c in pod.spec.init_containers if c.restart_policy != "Always"}
        given = {
            ask.container: [next(ids) for _ in range(ask.count)]
            for ask in request.asks
            if ask.container not in init_only
        }
        self._pods[pod.metadata.uid] = (pod, given)
        self._loads[pod.metadata.uid] = booking.loads if booking else {}
        return booking

    def memory_of(self, uid: str) -> dict[str, int]:
        """The MiB that the pod was given of each card, by UUID."""
        if self.mode == "share":
            return {uuid: load.memory_mib for uuid, load in self._loads.get(uid, {}).items()}
        given = self._pods[uid][1].values() if uid in self._pods else ()
        return {uuid: self._cards[uuid].usable_mib for uuids in given for uuid in uuids}

    def release(self, uid: str) -> None:
        self._pods.pop(uid, None)
        self._loads.pop(uid, None)

    async def call(self, method: str, request: bytes) -> bytes:
        """The kubelet's replies, byte for byte, without a socket for each of a thousand nodes."""
        if method == LIST:
            reply = wire.ListResponse()
            for pod, given in self._pods.values():
                entry = reply.pod_resources.add(
                    name=pod.metadata.name, namespace=pod.metadata.namespace
                )
                for name, ids in given.items():
                    container = entry.containers.add(name=name)
                    container.devices.add(resource_name=GPU_RESOURCE, device_ids=ids)
        else:
            reply = wire.AllocatableResponse()
            reply.devices.add(resource_name=GPU_RESOURCE, device_ids=self.devices)
        serialized: bytes = reply.SerializeToString()
        return serialized

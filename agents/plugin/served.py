"""What the node's live pods were really given, whatever their annotations say by now."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from agents.admission import Bookings
from agents.plugin.answer import MIG_DEVICES, POD_MEMORY, SHARES, STAMP
from agents.plugin.checkpoint import Entry
from agents.plugin.offers import SLOT
from pipeline.assignment import Assignment, Share, read_assignment
from pipeline.events import Card, MalformedError, decode
from pipeline.gpushare import PREFIX
from pipeline.inherited import read_inherited
from pipeline.kube.objects import Pod
from pipeline.manifests import GpushareUnit, gpu_resources
from pipeline.request import ALL, container_spans

_UNKNOWN = Assignment(version=1, containers={}, whole_cards=1)


def served_pods(
    entries: Iterable[Entry], pods: Iterable[Pod], cards: Mapping[str, Card], unit: GpushareUnit
) -> list[tuple[Pod, Assignment]]:
    """A pod holds its share until the API server shows it ended or gone, as it does for the server.

    So a successor that the server has bound is never refused for its predecessor's sake.
    An assignment with `whole_cards` is of a pod that has cards, but it is not known which.
    """
    given: dict[str, dict[str, tuple[Share, ...]]] = defaultdict(dict)
    waiting = set()
    for entry in entries:
        if is_waiting(entry):
            waiting.add(entry.pod_uid)
        else:
            given[entry.pod_uid][entry.container] = _shares(entry, cards)
    served = []
    for pod in pods:
        # One that runs and seems to wait has lost its grants with the state folder.
        if pod.finished or (pod.metadata.uid in waiting - given.keys() and is_new(pod)):
            continue
        containers = given.get(pod.metadata.uid)
        if containers and all(containers.values()):
            served.append((pod, Assignment(version=1, containers=containers)))
        elif containers:  # HAMi's ids, like ours, stand for no card.
            served.append((pod, _annotated(pod, cards, unit) or _UNKNOWN))
        # gpushare's pods have another resource, and any pod outlives a deleted checkpoint.
        elif pod.status.start_time and (assignment := _annotated(pod, cards, unit)):
            served.append((pod, assignment))
    return served


def memory_given(entries: Iterable[Entry]) -> Bookings:
    """Where no answer states a pod's peak, its containers' shares are added up."""
    sums: dict[str, Counter[str]] = defaultdict(Counter)
    peaks = {}
    for entry in entries:
        sums[entry.pod_uid].update({s.uuid: s.memory_mib for s in shares_given(entry)})
        with contextlib.suppress(KeyError, MalformedError):
            peaks[entry.pod_uid] = decode(entry.env[POD_MEMORY], dict[str, int])
    return {**sums, **peaks}


def is_slot(device_id: str) -> bool:
    return device_id.removeprefix(SLOT).isdecimal()


def is_new(pod: Pod) -> bool:
    return pod.status.phase == "Pending"


def is_waiting(entry: Entry) -> bool:
    """Whether it has a ticket for which it has been given nothing yet."""
    return bool(entry.ticket) and STAMP not in entry.env


def is_inherited(entry: Entry) -> bool:
    """Whether an earlier plugin served it, which is known by ids that are not our slots'."""
    return STAMP not in entry.env and not any(map(is_slot, entry.device_ids))


def _annotated(pod: Pod, cards: Mapping[str, Card], unit: GpushareUnit) -> Assignment | None:
    if size := pod.annotations.get(f"{PREFIX}DEV"):  # The card's, which shows gpushare's unit.
        unit = "MiB" if len(size) > 3 else "GiB"
    if inherited := read_inherited(pod, unit):
        return inherited.on(cards.values()) or _UNKNOWN
    if any(gpu_resources(container) for container, _ in container_spans(pod)):
        with contextlib.suppress(MalformedError):
            return read_assignment(pod)
    return None


def mig_devices(entries: Iterable[Entry]) -> dict[Share, str]:
    """The UUID under which each MIG instance was given out."""
    return {
        share: uuid
        for entry in entries
        if MIG_DEVICES in entry.env
        for share, uuid in zip(_shares(entry, {}), entry.env[MIG_DEVICES].split(","), strict=False)
    }


def shares_given(entry: Entry) -> tuple[Share, ...]:
    return _shares(entry, {})


def devices_given(entry: Entry) -> dict[str, str]:
    """The card of each device that was given out, by UUID."""
    instances = mig_devices([entry])
    return {instances.get(share, share.uuid): share.uuid for share in _shares(entry, {})}


def _shares(entry: Entry, cards: Mapping[str, Card]) -> tuple[Share, ...]:
    try:
        return decode(entry.env[SHARES], tuple[Share, ...])
    except (KeyError, MalformedError):
        # NVIDIA's plugin had the node before us, and its ids are whole cards.
        whole = (cards[uuid] for uuid in sorted(entry.device_ids & cards.keys()))
        return tuple(Share(card.uuid, card.index, card.usable_mib, ALL) for card in whole)

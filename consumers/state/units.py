"""`observe` nodes whose device plugin hands out something other than whole cards by UUID.

Time-slicing and MPS add `::<n>` to an id, MIG's single strategy gives instances, and GKE's plugin
names device files. gpubus cannot tell how much of a card each is, so it counts them as the kubelet
does. Any other id takes no pod: HAMi's plugin, for one, fails those that it did not place.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

from consumers.state.ledger import Charge, Stage
from pipeline.events import GpuSnapshot, PodResourcesSnapshot
from pipeline.manifests import MIG_PREFIX, SHARED_SUFFIX
from pipeline.request import GPU_RESOURCE

_UNIT = re.compile(r".+::\d+|MIG-.+|nvidia\d+(/.+)?")


class Units(NamedTuple):
    free: int
    cards: frozenset[str]
    """The UUIDs of the cards that they may be on."""


def on_other_resources(gpus: GpuSnapshot, resources: PodResourcesSnapshot | None) -> set[str]:
    """The pods that NVIDIA's plugin serves under another name, and so take no `nvidia.com/gpu`."""
    return {
        f"{pod.namespace}/{pod.name}"
        for pod in (resources.pods if resources and gpus.mode == "observe" else ())
        if all(
            each.resource.startswith(MIG_PREFIX) or each.resource.endswith(SHARED_SUFFIX)
            for each in pod.containers
        )
    }


def given_out(resources: PodResourcesSnapshot | None) -> dict[str, set[str]]:
    """The ids of the devices that the kubelet gave to each pod as `nvidia.com/gpu`."""
    return {
        f"{pod.namespace}/{pod.name}": {
            device
            for container in pod.containers
            if container.resource == GPU_RESOURCE
            for device in container.device_ids
        }
        for pod in (resources.pods if resources else ())
    }


def count_units(
    gpus: GpuSnapshot, resources: PodResourcesSnapshot | None, charges: Iterable[Charge]
) -> Units | None:
    """None if the plugin's ids are no units."""
    if resources is None or gpus.mode != "observe":
        return None
    if not any(map(_UNIT.fullmatch, resources.allocatable)):
        return None
    offered, others = set(resources.allocatable), on_other_resources(gpus, resources)
    given = given_out(resources)
    free = len(offered.difference(*given.values()))
    for charge in charges:
        # The kubelet knows pods by name, so until ours is bound any entry is a namesake's.
        if charge.stage is not Stage.BOOKED:
            free -= charge.whole_cards
        elif charge.pod not in others:
            free -= max(0, charge.whole_cards - len(given.pop(charge.pod, ())))
    parents: dict[str | None, str] = {card.uuid: card.uuid for card in gpus.cards}
    parents |= {each.uuid: card.uuid for card in gpus.cards for each in card.mig_instances}
    named = {device.partition("::")[0] for device in offered}
    if named <= parents.keys():
        return Units(max(0, free), frozenset(parents[device] for device in named))
    # A plugin withdraws a card that has failed, and here nothing shows whether it has.
    return Units(max(0, free), frozenset(card.uuid for card in gpus.cards if not card.fault))

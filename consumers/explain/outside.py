"""Obstacles that our model lacks, which only kube-scheduler sees, from its last message."""

import re
from typing import NamedTuple

from consumers.explain.remedies import Step
from consumers.state.pods import reached_us
from pipeline.device_classes import CLAIMS_ON_1_34, RIGHTS, UNALLOCATED, UNLISTED


class Outside(NamedTuple):
    cause: str
    step: Step
    everywhere: bool
    """It stops the pod before any node is looked at."""


# A pattern, its cause, the step's kind and text, and whether it holds on every node.
_KNOWN = (
    (
        r'persistentvolumeclaim "([^"]+)" not found',
        "its volume's PersistentVolumeClaim {0} does not exist",
        ("volume", "create the PersistentVolumeClaim {0}, or take that volume out of the pod"),
        True,
    ),
    (
        r'persistentvolumeclaim "([^"]+)" is being deleted',
        "its volume's PersistentVolumeClaim {0} is being deleted",
        ("volume", "create the PersistentVolumeClaim {0} again once it has gone"),
        True,
    ),
    (
        r"unbound immediate PersistentVolumeClaims",
        "a PersistentVolumeClaim of its volumes is not bound",
        ("volume", "give the claim a volume; `kubectl describe pvc` says why it has none"),
        True,
    ),
    (
        r"volumes to bind|enough free storage",
        "no volume can be made for its claims on the nodes that have room",
        ("volume", "use a StorageClass that serves those nodes"),
        False,
    ),
    (
        r"ReadWriteOncePod",
        "another pod uses its PersistentVolumeClaim, which is ReadWriteOncePod",
        ("volume", "end that pod, or use another claim"),
        True,
    ),
    (
        r"max volume count",
        "the nodes that have room can attach no more volumes",
        ("volume", "remove a pod with a volume from one of them"),
        False,
    ),
)
# Beside a DeviceClass the scheduler says these of every node without cards, too.
_OF_DRA = (
    (
        UNALLOCATED,
        "its resource claims cannot be allocated on the nodes that have room",
        ("claim", f"free a device for them; but {CLAIMS_ON_1_34}, so there remove that field"),
        False,
    ),
    (
        UNLISTED,
        "a DeviceClass has an extendedResourceName that the pod asks for, so the scheduler wants "
        "its sizes listed on the nodes that have room, and they are not",
        ("device-class", f"{RIGHTS}, as helm upgrade does; or remove that field from the class"),
        False,
    ),
)


def outside(message: str) -> Outside | None:
    known = _KNOWN if reached_us(message) else _KNOWN + _OF_DRA
    for pattern, cause, (kind, cure), everywhere in known:
        if match := re.search(pattern, message):
            named = match.groups()
            return Outside(cause.format(*named), Step(kind, cure.format(*named)), everywhere)
    return None

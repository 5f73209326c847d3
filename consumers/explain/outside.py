"""Obstacles that our model lacks, which only kube-scheduler sees, from its last message."""

import re
from typing import NamedTuple

from consumers.explain.answers import Step
from consumers.state.pods import reached_us
from pipeline.device_classes import CLAIMS_ON_1_34, RIGHTS, UNALLOCATED, UNLISTED


class Outside(NamedTuple):
    cause: str
    step: Step
    everywhere: bool
    """It stops the pod before any node is looked at."""


# By pattern, the cause and the cure.
_OF_CLAIMS = {
    r'persistentvolumeclaim "([^"]+)" not found': (
        "its volume's PersistentVolumeClaim {0} does not exist",
        "create the PersistentVolumeClaim {0}, or take that volume out of the pod",
    ),
    r'persistentvolumeclaim "([^"]+)" is being deleted': (
        "its volume's PersistentVolumeClaim {0} is being deleted",
        "create the PersistentVolumeClaim {0} again once it has gone",
    ),
    "unbound immediate PersistentVolumeClaims": (
        "a PersistentVolumeClaim of its volumes is not bound",
        "give the claim a volume; `kubectl describe pvc` says why it has none",
    ),
    "ReadWriteOncePod": (
        "another pod uses its PersistentVolumeClaim, which is ReadWriteOncePod",
        "end that pod, or use another claim",
    ),
}
_OF_VOLUMES = _OF_CLAIMS | {
    "volumes to bind|enough free storage": (
        "no volume can be made for its claims on the nodes that have room",
        "use a StorageClass that serves those nodes",
    ),
    "max volume count": (
        "the nodes that have room can attach no more volumes",
        "remove a pod with a volume from one of them",
    ),
}
# Beside a DeviceClass the scheduler says these of every node without cards, too.
_OF_DRA = {
    UNALLOCATED: (
        "its resource claims cannot be allocated on the nodes that have room",
        f"free a device for them; but {CLAIMS_ON_1_34}, so there remove that field",
    ),
    UNLISTED: (
        "a DeviceClass has an extendedResourceName that the pod asks for, so the scheduler wants "
        "its sizes listed on the nodes that have room, and they are not",
        f"{RIGHTS}, as helm upgrade does; or remove that field from the class",
    ),
}


def outside(message: str) -> Outside | None:
    for pattern, texts in (_OF_VOLUMES if reached_us(message) else _OF_VOLUMES | _OF_DRA).items():
        if match := re.search(pattern, message):
            cause, cure = (text.format(*match.groups()) for text in texts)
            kind = {UNALLOCATED: "claim", UNLISTED: "device-class"}.get(pattern, "volume")
            return Outside(cause, Step(kind, cure), pattern in _OF_CLAIMS)
    return None

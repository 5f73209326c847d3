"""Obstacles that only kube-scheduler sees, read from its last message about a pod."""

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
        r"volume node affinity|PersistentVolume's node affinity|volume zone|volumes to bind",
        "its volumes cannot be reached from the nodes that have room",
        ("volume", "use a volume in the zone of those nodes"),
        False,
    ),
    (
        r"free ports",
        "its hostPort is taken on the nodes that have room",
        ("port", "drop the hostPort, or choose another"),
        False,
    ),
    (
        r"pods? (anti-affinity|affinity) rules",
        "pod {0} rules keep it off the nodes that have room",
        ("pod-affinity", "make the pod {0} rule a preferred one, or drop it"),
        False,
    ),
    (
        r"topology spread constraints",
        "its topology spread constraints keep it off the nodes that have room",
        ("spread", "set whenUnsatisfiable: ScheduleAnyway in them"),
        False,
    ),
    (
        r"Insufficient (?!cpu\b|memory\b|nvidia\.com/gpu\b)([\w./-]*\w)",
        "the nodes that have room for its GPUs lack {0}",
        ("resource", "ask for less {0}, or for none"),
        False,
    ),
    (
        r"Too many pods",
        "the nodes that have room run as many pods as their kubelets allow",
        ("pod-limit", "remove any pod from one of them, or raise the kubelet's maxPods"),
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

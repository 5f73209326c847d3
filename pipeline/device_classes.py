"""What a DRA DeviceClass that stands for an extended resource means for shares.

Once a class stands for any of a pod's resources, kube-scheduler refuses every node that does not
list all the others, even those that it was told to ignore. NVIDIA's class stands for
`nvidia.com/gpu`, which every share has. So `share` nodes then list the sizes that pods ask for.
"""

import re
from collections.abc import Container, Set

from pipeline.claims import DRA, DRIVER
from pipeline.kube.objects import KubeStruct, Named, Node
from pipeline.request import GPU_RESOURCE
from pipeline.routing import BOOKED_RESOURCES

DEVICE_CLASSES = f"{DRA}/deviceclasses"
SIZES = frozenset(BOOKED_RESOURCES) - {GPU_RESOURCE}
UNLIMITED = "1P"
"""The amount of a listed size. The kubelet counts against it, so no node's pods may reach it."""
UNLISTED = "cannot fit resource"
"""What kube-scheduler says of a node that does not list one of the pod's resources."""
UNALLOCATED = "cannot allocate all claims"
"""What it says of a node without free devices for the pod's claims."""
CLAIMS_ON_1_34 = (
    "kube-scheduler 1.34 starts no GPU pod with a claim while a DeviceClass has "
    f"extendedResourceName: {GPU_RESOURCE}"
)
RIGHTS = "let the server list and watch deviceclasses, and patch nodes/status"
_IMPLICIT = "deviceclass.resource.kubernetes.io/"


class _Spec(KubeStruct):
    extended_resource_name: str = ""
    selectors: tuple[dict[str, dict[str, str]], ...] | None = None


class DeviceClass(Named):
    spec: _Spec

    @property
    def whole_cards(self) -> bool | None:
        """Whether its devices are whole cards, by its selectors' words. None if not NVIDIA's."""
        words = set(re.findall(r"[\w.-]+", repr(self.spec.selectors)))
        return words.isdisjoint(("mig", "vfio")) if DRIVER in words else None


def sizes_to_list(resources: Set[str], of_classes: Container[str]) -> frozenset[str]:
    """Those of a pod's resources that its node must list, given what classes stand for."""
    affected = any(name in of_classes or name.startswith(_IMPLICIT) for name in resources)
    return SIZES & resources if affected else frozenset()


def advertised_by(node: Node) -> frozenset[str]:
    """The extended resources of which the node has any. A size that gpubus lists is not one."""
    return frozenset(
        name
        for name, amount in node.status.allocatable.items()
        if "/" in name and str(amount) != "0" and not (name in SIZES and amount == UNLIMITED)
    )

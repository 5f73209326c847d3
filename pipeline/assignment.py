"""The booking that a bind writes on a pod. A stored, public format: see docs/formats.md."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Annotated, Literal

from msgspec import Meta, Struct

from pipeline.events import Count, Name, decode, encode
from pipeline.kube.objects import Pod
from pipeline.mig import MigSlot
from pipeline.request import ALL, Span

ASSIGNMENT_ANNOTATION = "gpubus.io/assignment"
CLAIM_ANNOTATION = "gpubus.io/claim"
"""On a pod that is preempting others: the node on which room is being made for it."""
UNGATED_ANNOTATION = "gpubus.io/ungated-at"
"""When a pod's last scheduling gate was removed, in seconds since 1970. Its wait begins then."""
LONGEST_BIND_S = 25.0
"""No server's --bind-deadline-seconds is longer."""
_NO_INSTANCES: frozenset[MigSlot] = frozenset()


class Share(Struct, frozen=True, omit_defaults=True, gc=False):
    """One container's part of one card."""

    uuid: Name
    index: Count
    memory_mib: Count
    cores: Annotated[int, Meta(ge=0, le=ALL)]
    mig: MigSlot | None = None
    """The instance that is the share. `uuid` names the parent card."""


class Load(Struct, frozen=True, gc=False):
    """What is booked on one card."""

    memory_mib: int = 0
    cores: int = 0
    shares: int = 0
    exclusive: bool = False
    instances: frozenset[MigSlot] = _NO_INSTANCES
    """All of a pod's instances are made at its admission, so they last for its whole life."""

    def __add__(self, other: "Load") -> "Load":
        return Load(
            self.memory_mib + other.memory_mib,
            self.cores + other.cores,
            self.shares + other.shares,
            self.exclusive or other.exclusive,
            self.instances | other.instances if other.instances else self.instances,
        )

    def __or__(self, other: "Load") -> "Load":
        """The peak of two loads that never run together."""
        return Load(
            max(self.memory_mib, other.memory_mib),
            max(self.cores, other.cores),
            max(self.shares, other.shares),
            self.exclusive or other.exclusive,
            self.instances | other.instances if other.instances else self.instances,
        )


class Assignment(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    version: Literal[1]
    containers: dict[str, tuple[Share, ...]]
    whole_cards: Count = 0
    """On an `observe` node the kubelet picks the cards, so only their number is booked."""
    card_mib: Count = 0
    """The size of that node's largest card, for quotas to use while its agent is silent."""

    def to_json(self) -> str:
        return encode(self).decode()

    def shares(self) -> list[Share]:
        return [share for shares in self.containers.values() for share in shares]

    def peak_loads(self, spans: Mapping[str, Span]) -> dict[str, Load]:
        """The most that the pod uses of each card at any one time, by UUID."""
        if len(self.containers) == 1:
            (shares,) = self.containers.values()
            if not any(share.mig for share in shares):
                loads = {s.uuid: Load(s.memory_mib, s.cores, 1, s.cores == ALL) for s in shares}
                if len(loads) == len(shares):
                    return loads
        always = Span(0, max((span.last for span in spans.values()), default=0))
        staged: dict[tuple[str, int], Load] = defaultdict(Load)
        lasting: dict[tuple[str, MigSlot], Load] = defaultdict(Load)
        for container, shares in self.containers.items():
            for share in shares:
                instances = frozenset([share.mig]) if share.mig else _NO_INSTANCES
                load = Load(share.memory_mib, share.cores, 1, share.cores == ALL, instances)
                if share.mig:  # It exists at every stage, and a later container may take it over.
                    lasting[share.uuid, share.mig] |= load
                else:
                    for stage in spans.get(container, always).stages:
                        staged[share.uuid, stage] += load
        peaks: dict[str, Load] = defaultdict(Load)
        for (uuid, _), load in staged.items():
            peaks[uuid] |= load
        for (uuid, _), load in lasting.items():
            peaks[uuid] += load
        return dict(peaks)


def read_assignment(pod: Pod) -> Assignment | None:
    """The pod's booking, if it has one. Raises MalformedError if that cannot be read."""
    text = pod.annotations.get(ASSIGNMENT_ANNOTATION)
    return None if text is None else decode(text, Assignment)

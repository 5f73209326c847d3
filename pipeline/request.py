"""The one request type that the core knows, in MiB and percent of compute."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from pipeline.kube.objects import Container, Pod
from pipeline.mig import MigProfile, MigTable, compute_percent, profile_named

GPU_RESOURCE = "nvidia.com/gpu"
CLAIMED_GPUS = "gpubus.io/claimed-gpus"
"""The webhook writes here how many whole cards a pod's claims ask for, so that we bind the pod."""
SCHEDULER_NAME = "gpubus"
ALL = 100
"""All of a card, in percent. A container with all of the compute has the card to itself."""

Packing = Literal["binpack", "spread"]
PolicyName = Literal["priced", Packing]
DEFAULT_POLICY: PolicyName = "priced"


class RequestError(ValueError):
    """A pod's GPU request is impossible or ambiguous. The message is for the pod's owner."""


class Span(Struct, frozen=True):
    """The stages of a pod's life in which a container runs, both ends included.

    Each plain init container is a stage of its own, and the app containers share the last one.
    """

    first: int = 0
    last: int = 0

    @property
    def stages(self) -> range:
        return range(self.first, self.last + 1)

    def meets(self, other: "Span") -> bool:
        return self.first <= other.last and other.first <= self.last


def container_spans(pod: Pod) -> Iterator[tuple[Container, Span]]:
    """Each container with its span, in the order in which the kubelet starts them."""
    last = sum(c.restart_policy != "Always" for c in pod.spec.init_containers)
    stage = 0
    for container in pod.spec.init_containers:
        if container.restart_policy == "Always":
            yield container, Span(stage, last)
        else:
            yield container, Span(stage, stage)
            stage += 1
    for container in pod.spec.containers:
        yield container, Span(last, last)


class Ask(Struct, frozen=True, kw_only=True):
    """What one container wants: `count` different cards, and this much of each."""

    container: str
    span: Span = Span()
    count: int = 1
    memory_mib: int | None = None
    memory_percent: int = ALL
    """A percentage of the chosen card's usable memory. It applies when `memory_mib` is None."""
    cores: int = ALL
    counted: bool = True
    """The container names `nvidia.com/gpu`, so NVIDIA's plugin would be asked for its cards."""
    profile: str | None = None
    """It wants `count` MIG instances of this profile, which may be on one card."""
    mig: bool | None = None
    """True if only MIG instances will do, False if only cards without MIG will."""

    @property
    def instances(self) -> bool:
        """`count` is of MIG instances, so several may be on one card."""
        return bool(self.profile or self.mig)

    def profile_on(self, table: MigTable, usable_mib: int) -> MigProfile | None:
        """The profile that it names, or else the smallest that holds it, unless it is whole."""
        if self.mig is False:
            return None
        if self.mig and self.whole:
            return max((p for p in table if p.plain), key=lambda p: p.compute_slices, default=None)
        if self.profile or self.whole:
            return profile_named(table, self.profile or "")
        memory = self.memory_on(usable_mib)
        enough = (
            profile
            for profile in table
            if profile.plain
            and min(profile.memory_mib, usable_mib) >= memory
            and compute_percent(table, profile) >= self.cores
        )
        return min(enough, key=lambda p: (p.memory_slices, p.compute_slices), default=None)

    def memory_on(self, usable_mib: int) -> int:
        if self.memory_mib is not None:
            return self.memory_mib
        return usable_mib * self.memory_percent // ALL

    @property
    def whole(self) -> bool:
        return self.memory_mib is None and self.memory_percent == ALL and self.cores == ALL


class CardFilter(Struct, frozen=True, kw_only=True):
    """Which cards a pod accepts. Model texts are in lower case, and exclusion wins."""

    models: tuple[str, ...] = ()
    """Whole names, with or without the NVIDIA that tables leave out."""
    model_parts: tuple[str, ...] = ()
    excluded_model_parts: tuple[str, ...] = ()
    uuids: tuple[str, ...] = ()
    excluded_uuids: tuple[str, ...] = ()

    def allows_model(self, model: str) -> bool:
        if not (self.models or self.model_parts or self.excluded_model_parts):
            return True
        name = model.strip().lower()
        return (
            (not self.models or name in self.models or name.removeprefix("nvidia ") in self.models)
            and (not self.model_parts or any(part in name for part in self.model_parts))
            and not any(part in name for part in self.excluded_model_parts)
        )

    def allows_uuid(self, uuid: str) -> bool:
        return (not self.uuids or uuid in self.uuids) and uuid not in self.excluded_uuids


class GpuRequest(Struct, frozen=True, cache_hash=True):
    asks: tuple[Ask, ...]
    cards: CardFilter = CardFilter()
    node_packing: Packing | None = None
    """How the pod wants its node chosen, instead of by the service's policy."""
    card_packing: Packing | None = None
    topology_aware: bool = False
    """Links come before the policy's choice of cards, as they always do for whole ones."""
    numa_bind: bool = False
    """The cards of each container must share a NUMA node."""
    by_claim: bool = False
    """Its cards come from NVIDIA's DRA driver."""

    @property
    def names_profile(self) -> bool:
        return any(ask.instances for ask in self.asks)

    @property
    def peak_count(self) -> int:
        """The most devices that the pod holds at one time, as the kubelet counts them."""
        if len(self.asks) == 1:
            return self.asks[0].count
        return max(
            sum(other.count for other in self.asks if ask.span.first in other.span.stages)
            for ask in self.asks
        )

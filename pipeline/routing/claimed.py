"""What a new pod's resource claims ask of NVIDIA's DRA driver, and whether gpubus can queue it."""

from collections.abc import Container, Iterator, Mapping
from typing import Any, NamedTuple

from msgspec import field
from msgspec.structs import replace

from pipeline.claims import DRIVER, SELECTS_ANNOTATION
from pipeline.events import MAX_CARDS, decode, encode
from pipeline.kube.objects import KubeStruct, Pod
from pipeline.manifests import gpu_resources, has_kai_share
from pipeline.request import CLAIMED_GPUS, container_spans
from pipeline.routing.manifest import Json, containers, inside, json_patch, metadata_patch
from pipeline.routing.markers import IGNORED_ANNOTATION
from pipeline.routing.verdict import Review

_UNQUEUED = (
    "gpubus counts and bills the pod's claims once they are allocated, but cannot queue it, start "
    "it with a gang or hold it to a quota, since "
)
_LIMITED = "a GPU limit covers this namespace, and gpubus cannot hold these claims to it, since "
_BOTH = "the pod asks for GPUs in its limits too; ask in one of the two ways"
_TOO_LATE = "they were not known when the pod was created; delete the pod, and create it again"


class _Request(KubeStruct):
    device_class_name: str = ""
    allocation_mode: str = "ExactCount"
    count: int = 1
    admin_access: bool | None = None
    selectors: tuple[Any, ...] | None = None
    capacity: Any = None


class _Alternatives(KubeStruct):
    exactly: _Request | None = None
    first_available: tuple[_Request, ...] | None = None


class _Devices(KubeStruct):
    requests: tuple[_Alternatives, ...] | None = None
    constraints: tuple[Any, ...] | None = None


class ClaimSpec(KubeStruct):
    devices: _Devices = field(default_factory=_Devices)


class Claimed(NamedTuple):
    cards: int = 0
    """0 if gpubus does not queue the pod for them."""
    selects: bool = False
    first: str = ""
    """The pod's name for one of these claims."""
    warning: str = ""
    obstacle: str = ""
    """Why no limit could hold it, with the cure, if it does claim cards on nodes that we serve."""

    @property
    def alone(self) -> bool:
        """It may ask for GPUs by its claims, and asks in no other way."""
        return bool(self.cards or self.warning)


def read_claimed(
    pod: Pod, specs: Mapping[str, ClaimSpec | None], classes: Mapping[str, bool], served: bool
) -> Claimed:
    """`specs` go by the pod's names for its claims, and are None if they could not be read.

    `classes` has NVIDIA's classes, each with whether its devices are whole cards. `served` says
    that an agent runs on a node of the driver.
    """
    found, obstacles, unknown = Claimed(), list[str](), list[str]()
    for claim in pod.spec.resource_claims:
        if (spec := specs.get(claim.name)) is None:
            name = claim.resource_claim_template_name or claim.resource_claim_name
            unknown += [f"{name} could not be read; create it before the pod"] * served
            continue
        for request, is_choice in of_nvidia(spec, classes):
            if claim.resource_claim_name:
                obstacles.append("other pods may share a named claim; use a ResourceClaimTemplate")
            elif is_choice or request.allocation_mode == "All":
                obstacles.append("their number is open; ask for `exactly` with a count")
            elif request.capacity or not classes[request.device_class_name]:
                obstacles.append(
                    "they ask for part of a card; use nvidia.com/gpumem on share nodes"
                )
            narrowed = request.selectors or spec.devices.constraints
            selects = found.selects or narrowed or request.device_class_name != DRIVER
            found = Claimed(found.cards + request.count, bool(selects), found.first or claim.name)
    if found.cards > MAX_CARDS:
        obstacles.append(f"they ask for more than {MAX_CARDS} cards")
    asked = {name for each, _ in container_spans(pod) for name in gpu_resources(each)}
    if asked - {CLAIMED_GPUS} or has_kai_share(pod):  # It is queued for its limits.
        return Claimed(obstacle=_BOTH if found.cards and served else "")
    if found.cards and not served:
        unknown.append("no agent of gpubus runs on a node of NVIDIA's DRA driver")
    if not (told := [*obstacles, *unknown]):
        return found
    return Claimed(warning=_UNQUEUED + told[0], obstacle=told[0] if found.cards and served else "")


def unread(cause: str, *, served: bool) -> Claimed:
    """Of claims that may be for cards, and were not looked at."""
    return Claimed(warning=_UNQUEUED + cause, obstacle=cause) if served else Claimed()


def beyond_its_turn(pod: Pod, claimed: Claimed) -> Claimed:
    """Of a pod that exists, and is queued only for what its claims asked when it was created."""
    queued = (gpu_resources(each).get(CLAIMED_GPUS) for each, _ in container_spans(pod))
    covered = str(claimed.cards) in map(str, queued)
    return claimed._replace(obstacle=_TOO_LATE) if claimed.cards and not covered else claimed


def refusal(claimed: Claimed) -> str:
    return _LIMITED + claimed.obstacle


def of_nvidia(spec: ClaimSpec, classes: Container[str]) -> Iterator[tuple[_Request, bool]]:
    """A monitor's admin access takes no card."""
    for each in spec.devices.requests or ():
        for request in filter(None, (each.exactly, *(each.first_available or ()))):
            if request.device_class_name in classes and not request.admin_access:
                yield request, request is not each.exactly


def marked(manifest: Json, claimed: Claimed) -> Json:
    """A copy that asks for the claimed cards in a resource, which is routed like any other."""
    edited = decode(encode(manifest), Json)
    every = list(containers(edited))
    for each in every:
        for kind in ("limits", "requests"):
            (each.get("resources", {}).get(kind) or {}).pop(CLAIMED_GPUS, None)
    users = (c for c in every if claimed.first in repr(c.get("resources", {}).get("claims")))
    user = next(users, every[0])
    for kind in ("limits", "requests"):
        inside(user, "resources", kind)[CLAIMED_GPUS] = str(claimed.cards or 1)
    metadata_patch(edited, annotations={SELECTS_ANNOTATION: "true" if claimed.selects else None})
    return edited


def routed_or_told(manifest: Json, found: Review, claimed: Claimed) -> Review:
    """Given the review of a `marked` pod that gpubus would take. Its event repeats the warning."""
    if claimed.cards:
        return replace(found, patch=tuple(json_patch(manifest, found.pod)))
    edits = metadata_patch(manifest, annotations={IGNORED_ANNOTATION: claimed.warning})
    return Review(outcome="untouched", pod=manifest, warnings=(claimed.warning,), patch=(*edits,))


def has_marker(pod: Pod) -> bool:
    return any(CLAIMED_GPUS in gpu_resources(each) for each, _ in container_spans(pod))

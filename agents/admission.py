"""The node's own check of a booking. Of two pods that conflict, the first admitted wins."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

from agents.errors import HandoverError
from agents.mig_plan import describe_slot
from pipeline.assignment import Assignment, Load, Share, read_assignment
from pipeline.events import Card, MalformedError
from pipeline.kube.objects import Pod
from pipeline.manifests import GpushareUnit, read_request
from pipeline.mig import MigSlot, compute_percent, open_starts, profile_named
from pipeline.request import ALL, Ask, GpuRequest, RequestError, container_spans

Loads = Mapping[str, Load]
"""By card UUID."""

_AGAIN = "create the pod again and let the scheduler place it"


Bookings = Mapping[str, Mapping[str, int]]
"""MiB by pod UID, and then by card UUID."""


class Booking(NamedTuple):
    request: GpuRequest
    assignment: Assignment
    loads: Loads
    with_others: Loads
    """The pod's loads plus those of the pods that already have their cards."""
    unit: GpushareUnit
    """The unit in which the server read `aliyun.com/gpu-mem`."""


class _WrongSizeError(HandoverError):
    pass


def peak_loads(pod: Pod, assignment: Assignment) -> Loads:
    return assignment.peak_loads({container.name: span for container, span in container_spans(pod)})


def added_up(loads: Iterable[Loads]) -> Loads:
    total: dict[str, Load] = defaultdict(Load)
    for each in loads:
        for uuid, load in each.items():
            total[uuid] += load
    return total


def check_booking(
    pod: Pod, cards: Mapping[str, Card], served: Iterable[Loads], unit: GpushareUnit
) -> Booking:
    """The pod's booking, if it is what the pod asks for and fits beside the pods being served.

    The annotation proves nothing by itself, since a pod's owner can write it. `unit` is
    only tried first: the booked size shows which the server counts in.
    """
    try:
        return _checked(pod, cards, served, unit)
    except _WrongSizeError:
        with contextlib.suppress(_WrongSizeError):
            return _checked(pod, cards, served, "MiB" if unit == "GiB" else "GiB")
        raise


def _checked(
    pod: Pod, cards: Mapping[str, Card], served: Iterable[Loads], unit: GpushareUnit
) -> Booking:
    try:
        request, assignment = read_request(pod, unit), read_assignment(pod)
    except RequestError as error:
        raise _WrongSizeError(str(error)) from error
    except MalformedError as error:
        raise HandoverError(f"the pod's GPU booking is unreadable ({error}); {_AGAIN}") from error
    if request is None or assignment is None or not assignment.containers:
        raise HandoverError(f"the pod has no GPU booking; leave nodeName unset, {_AGAIN}")
    if assignment.containers.keys() != {ask.container for ask in request.asks}:
        raise HandoverError(f"the booking is not for the containers that ask for GPUs; {_AGAIN}")
    for ask in request.asks:
        _check_shares(ask, assignment.containers[ask.container], cards)
    if cause := _shared_at_once(request.asks, assignment):
        raise HandoverError(f"{cause}; {_AGAIN}")
    loads, taken = peak_loads(pod, assignment), added_up(served)
    for uuid, load in loads.items():
        if excess := _excess(cards[uuid], taken.get(uuid, Load()), load):
            raise HandoverError(f"GPU {cards[uuid].index} is over-booked ({excess}); {_AGAIN}")
    return Booking(request, assignment, loads, added_up([taken, loads]), unit)


def _check_shares(ask: Ask, shares: tuple[Share, ...], cards: Mapping[str, Card]) -> None:
    distinct = {(share.uuid, share.mig if ask.instances else None) for share in shares}
    if not ask.count == len(shares) == len(distinct):
        kind = "instance" if ask.instances else "card"
        raise HandoverError(
            f"container {ask.container} asks for {ask.count} different {kind}(s), "
            f"which its booking does not name; {_AGAIN}"
        )
    instances = ask.instances or any(share.mig for share in shares)
    for share in shares:
        if (card := cards.get(share.uuid)) is None:
            raise HandoverError(f"the booked card {share.uuid} is not on this node; {_AGAIN}")
        if card.fault:
            raise HandoverError(f"GPU {card.index} takes no new pods ({card.fault}); {_AGAIN}")
        if card.mig or instances:
            if cause := _misfit(ask, share, card):
                raise _WrongSizeError(f"{cause}; {_AGAIN}")
            continue
        memory_mib = ask.memory_on(card.usable_mib)
        if (share.memory_mib, share.cores) != (memory_mib, ask.cores):
            raise _WrongSizeError(
                f"container {ask.container} asks for {memory_mib} MiB and {ask.cores}% of compute "
                f"but is booked {share.memory_mib} MiB and {share.cores}%; {_AGAIN}"
            )


def _excess(card: Card, taken: Load, added: Load) -> str | None:
    if card.mig:
        return _overlap(card, taken.instances, added.instances)
    total = taken + added
    if total.memory_mib > card.usable_mib:
        return f"{total.memory_mib} of {card.usable_mib} MiB"
    if total.exclusive and total.shares > 1:
        return "a container has booked it for itself"
    return f"{total.cores}% of its compute" if total.cores > ALL else None


def _misfit(ask: Ask, share: Share, card: Card) -> str | None:
    """Why the share is not the instance that the container asks for, if it is not."""
    if not card.mig:
        return f"GPU {card.index} is not in MIG mode"
    if not card.mig_profiles:
        return f"GPU {card.index} is in MIG mode and unreadable, as the agent's log explains"
    profile = ask.profile_on(card.mig_profiles, card.usable_mib)
    if profile is None or share.mig is None:
        return (
            f"GPU {card.index} is in MIG mode and {ask.container} is booked no instance that fits"
        )
    size = min(profile.memory_mib, card.usable_mib), compute_percent(card.mig_profiles, profile)
    if (share.mig.profile, share.memory_mib, share.cores) != (profile.name, *size):
        return (
            f"container {ask.container} needs {profile.name} with {size[0]} MiB and {size[1]}% of "
            f"compute but is booked {share.mig.profile} with {share.memory_mib} MiB and "
            f"{share.cores}%"
        )
    return None


def _shared_at_once(asks: Sequence[Ask], assignment: Assignment) -> str | None:
    """Containers of one pod may have the same instance if they never run together."""
    users: dict[tuple[str, MigSlot], list[Ask]] = {}
    for ask in asks:
        for share in assignment.containers[ask.container]:
            if share.mig:
                users.setdefault((share.uuid, share.mig), []).append(ask)
    for (_, slot), own in users.items():
        if any(one.span.meets(other.span) for one, other in combinations(own, 2)):
            return f"{describe_slot(slot)} is booked twice for containers that run together"
    return None


def _overlap(card: Card, taken: Collection[MigSlot], added: Collection[MigSlot]) -> str | None:
    """Why a pod's instances cannot all exist beside those of the pods being served, if so."""
    layout = list(taken)
    for slot in sorted(added):
        profile = profile_named(card.mig_profiles, slot.profile)
        if profile is None or slot.start not in open_starts(card.mig_profiles, layout, profile):
            return f"there is no room for {describe_slot(slot)}"
        layout.append(slot)
    return None

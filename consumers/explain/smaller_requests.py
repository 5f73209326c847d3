"""The most that a waiting pod could ask for and still be placed now."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from consumers.explain.answers import Remedy, Step
from consumers.explain.changes import changed_pod
from consumers.state.pods import GpuPod
from pipeline.manifests import HAMI_CORES, HAMI_MEMORY, HAMI_PERCENTAGE, MIG_PREFIX
from pipeline.mig import MigProfile
from pipeline.request import ALL, GPU_RESOURCE, Ask

_LEAST_PART = 4
"""Less than a quarter of an amount would be another workload, so it is not suggested."""

Finder = Callable[[GpuPod], str | None]
"""A node on which the pod fits."""


class _Dial(NamedTuple):
    """One amount in a pod's request."""

    asked: int
    least: int
    step: Callable[[GpuPod, int], Step]
    """Given the pod with the other dials turned, and this one's value."""


def smaller_requests(pod: GpuPod, profiles: Collection[MigProfile], find: Finder) -> list[Remedy]:
    """Each amount that is enough when lowered alone, least cut first; or else several at once."""
    dials = [dial for dial in _dials(pod, profiles) if dial.least < dial.asked]
    alone = [found for dial in dials if (found := _lowered(pod, [dial], find))]
    if not alone and len(dials) > 1 and (together := _lowered(pod, dials, find)):
        alone = [together]
    return [remedy for _, remedy in sorted(alone, key=lambda found: found[0])]


def _lowered(pod: GpuPod, dials: Sequence[_Dial], find: Finder) -> tuple[float, Remedy] | None:
    """Turn them all down, then each back up as far as the pod still fits."""
    values = [dial.least for dial in dials]

    def turned(amounts: Sequence[int]) -> GpuPod:
        changed = pod
        for dial, amount in zip(dials, amounts, strict=True):
            if amount < dial.asked:
                changed = changed_pod(changed, dial.step(changed, amount))
        return changed

    if (node := find(turned(values))) is None:
        return None
    for at, dial in enumerate(dials):
        too_much, middle = dial.asked + 1, dial.asked
        while values[at] < middle:
            if found := find(turned([*values[:at], middle, *values[at + 1 :]])):
                node, values[at] = found, middle
            else:
                too_much = middle
            middle = (values[at] + too_much) // 2
    cuts = [(dial, value) for dial, value in zip(dials, values, strict=True) if value < dial.asked]
    size = sum(1 - value / dial.asked for dial, value in cuts)
    steps = (dial.step(turned(values), value) for dial, value in cuts)
    return size, Remedy(node, list(dict.fromkeys(steps)))


def _dials(pod: GpuPod, profiles: Collection[MigProfile]) -> Iterator[_Dial]:
    assert pod.request is not None
    for ask in pod.request.asks:
        yield from _ask_dials(ask, profiles, named=len(pod.request.asks) > 1)
    yield _host_dial(pod.host.cpu_milli, "cpu", "m")
    yield _host_dial(math.ceil(pod.host.memory_mib), "memory", "Mi")


def _part(amount: int) -> int:
    return -(-amount // _LEAST_PART)


def _host_dial(asked: int, resource: str, unit: str) -> _Dial:
    def step(_: GpuPod, value: int) -> Step:
        text = f"request {asked - value}{unit} less {resource}: {value}{unit} in all"
        return Step("ask-less", text, resource=resource, value=value)

    return _Dial(asked, _part(asked), step)


def _ask_dials(ask: Ask, profiles: Collection[MigProfile], *, named: bool) -> Iterator[_Dial]:
    def step(what: str, resource: str, value: int) -> Step:
        whose = f" in container {ask.container}" if named else ""
        text = f"ask for {what}{whose} ({resource}: {value})"
        return Step("ask-less", text, container=ask.container, resource=resource, value=value)

    def dial(asked: int, what: str, resource: str) -> _Dial:
        return _Dial(asked, _part(asked), lambda _, n: step(what.format(asked - n), resource, n))

    def instances(pod: GpuPod, count: int = 0, profile: str = "") -> Step:
        """Profile and count are one resource, so a change of both is one step."""
        assert pod.request is not None
        new = next(each for each in pod.request.asks if each.container == ask.container)
        count, profile = count or new.count, profile or new.profile or ""
        cuts = [f"{ask.count - count} instance(s) fewer"] * (count < ask.count)
        cuts += ["a smaller profile"] * (profile != ask.profile)
        return step(" and ".join(cuts), f"{MIG_PREFIX}{profile}".replace("+", "."), count)

    if ask.profile:
        names = _smaller_profiles(ask.profile, profiles)
        yield _Dial(ask.count, _part(ask.count), instances)
        yield _Dial(len(names) + 1, 1, lambda pod, n: instances(pod, profile=names[n - 1]))
        return
    yield dial(ask.count, "{} GPU(s) fewer", GPU_RESOURCE)
    if ask.whole:
        if ask.count == 1:  # A job on several cards needs all of each, and the links between them.
            yield dial(ALL, "a share, not a whole card", HAMI_PERCENTAGE)
        return
    if ask.memory_mib is None:
        yield dial(ask.memory_percent, "{}% less of a card's memory", HAMI_PERCENTAGE)
    else:
        yield dial(ask.memory_mib, "{} MiB less", HAMI_MEMORY)
    yield dial(ask.cores, "{}% less of the cores", HAMI_CORES)


def _smaller_profiles(name: str, profiles: Collection[MigProfile]) -> list[str]:
    """The cluster's profiles that are below this one, smallest first."""
    sizes = {each.name: (each.memory_mib, each.compute_slices) for each in profiles}
    if (own := sizes.get(name)) is None:
        return []
    plain = {each.name for each in profiles if each.plain}
    return sorted((each for each in plain if sizes[each] < own), key=sizes.__getitem__)

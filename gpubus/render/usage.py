"""Booked beside used, for a pod or for a job's pods together."""

from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Self

from msgspec import Struct

from consumers.api.models import PodGpu
from gpubus.render.format import total


class Use(Struct, kw_only=True):
    """What is not known is None."""

    booked_mib: int | None
    used_mib: int | None
    idle_mib: int | None
    """Booked and not used. Use beyond one booking does not make up for another that is idle."""
    utilization_percent: int | None
    """The mean over the cards."""

    @classmethod
    def of(cls, gpus: Sequence[PodGpu]) -> Self:
        """Without cards, as until the kubelet has named those it chose, nothing is known."""
        if not gpus:
            return cls(booked_mib=None, used_mib=None, idle_mib=None, utilization_percent=None)
        loads = [gpu.utilization_percent for gpu in gpus]
        return cls(
            booked_mib=sum(gpu.booked_mib for gpu in gpus),
            used_mib=total(gpu.used_mib for gpu in gpus),
            idle_mib=total(map(_idle, gpus)),
            utilization_percent=None if None in loads else round(fmean(x or 0 for x in loads)),
        )

    @property
    def mostly_idle(self) -> bool:
        return 2 * (self.idle_mib or 0) > (self.booked_mib or 0)

    @property
    def rank(self) -> tuple[int, int]:
        """Sorts the most idle first."""
        return -(self.idle_mib or 0), -(self.booked_mib or 0)


def _idle(gpu: PodGpu) -> int | None:
    return None if gpu.used_mib is None else max(0, gpu.booked_mib - gpu.used_mib)


def describe_total(uses: Iterable[Use], noun: str) -> str:
    every = list(uses)
    known = [use for use in every if use.used_mib is not None]
    text = f"Booked: {sum(use.booked_mib or 0 for use in every)} MiB."
    if known:
        used, idle = sum(u.used_mib or 0 for u in known), sum(u.idle_mib or 0 for u in known)
        text += f" Used: {used} MiB. Idle: {idle} MiB."
    if unknown := len(every) - len(known):
        text += f" The use of {unknown} {noun}(s) is not known."
    return text

"""One policy's run through a workload, and its figures."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from consumers.placement.index import Floats
from consumers.placement.policies import make_policy
from consumers.state.joined import ViewSettings
from gpubus.replay.cluster import Cluster, Placement
from gpubus.replay.workload import Workload
from pipeline.request import PolicyName


class Curve(NamedTuple):
    """After each pod, in percent of the cluster's GPUs."""

    arrived: Floats
    allocated: Floats

    def at(self, percent: int) -> float | None:
        """The mean allocation while the arrived demand rounds to this, if it ever does."""
        near = np.rint(self.arrived) == percent
        return float(self.allocated[near].mean()) if near.any() else None


class Summary(Struct, kw_only=True):
    policy: str
    pods: int
    placed: int
    refused: int
    gpus: int
    allocated_gpus: float
    arrived_percent: float
    allocated_percent: float
    allocated_percent_at_100: float | None
    """When the pods so far had asked for as many GPUs as there are."""
    refusals: dict[str, int]


class Run(NamedTuple):
    placements: Sequence[Placement]
    curve: Curve
    summary: Summary


def curve_of(workload: Workload, allocated: Sequence[float]) -> Curve:
    """`allocated` is each pod's GPUs, or 0 if it was refused."""
    asked = [got or job.gpus for job, got in zip(workload.jobs, allocated, strict=True)]
    scale = 100 / workload.capacity
    return Curve(np.cumsum(asked) * scale, np.cumsum(allocated) * scale)


def run(workload: Workload, policy: PolicyName, advance: Callable[[], None] = lambda: None) -> Run:
    """Pods come one at a time and stay. One that fits nowhere is not tried again."""
    cluster = Cluster(
        workload.nodes, make_policy(policy), ViewSettings(gpushare_unit=workload.gpushare_unit)
    )
    placements = []
    for job in workload.jobs:
        placements.append(cluster.place(job.listed))
        advance()
    allocated = [placement.gpus for placement in placements]
    curve = curve_of(workload, allocated)
    refusals = Counter(placement.reason for placement in placements if not placement.node)
    at_100 = curve.at(100)
    summary = Summary(
        policy=policy,
        pods=len(placements),
        placed=len(placements) - refusals.total(),
        refused=refusals.total(),
        gpus=workload.capacity,
        allocated_gpus=round(float(sum(allocated)), 2),
        arrived_percent=round(float(curve.arrived.max(initial=0)), 2),
        allocated_percent=round(float(curve.allocated.max(initial=0)), 2),
        allocated_percent_at_100=None if at_100 is None else round(at_100, 2),
        refusals=dict(refusals.most_common()),
    )
    return Run(placements, curve, summary)

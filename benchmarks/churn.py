"""Packing while pods come and go, at a steady offered load."""

import heapq
import sys
from statistics import fmean
from typing import NamedTuple, get_args

import numpy as np

from benchmarks.baselines import Baseline
from benchmarks.packing import COMPARED, arguments, contender, load
from benchmarks.retrying import Retrying
from consumers.placement.policies import make_policy
from gpubus.replay.cluster import Cluster, Placement
from gpubus.replay.workload import Workload
from pipeline.errors import GpubusError
from pipeline.request import PolicyName

_WARM_UP, _MEASURED = 1, 2
"""In mean lifetimes, after the first fill."""
_LIFETIME_S = 3600
"""It matters only to the queue, which goes by how long a pod has waited."""


class Outcome(NamedTuple):
    allocated_percent: float
    multi_gpu_admitted: float
    multi_gpu_arrived: float


def measure(original: Workload, policy: str, load_percent: float, seed: int) -> Outcome:
    """One random pod comes at each step, and stays for an exponential number of steps.

    The mean lifetime is such that, were none refused, the pods would ask for the given load.
    A refused pod does not come back. Every policy meets the same pods and lifetimes.
    """
    random, capacity = np.random.default_rng(seed), original.capacity
    lifetime = _lifetime(original, load_percent)
    nodes = [original.nodes[at] for at in random.permutation(len(original.nodes))]
    cluster = contender(policy, original._replace(nodes=nodes), original)
    running: list[tuple[float, Placement]] = []
    allocated, samples, multi_gpu = 0.0, [], []
    for step in range(-lifetime, (_WARM_UP + _MEASURED) * lifetime):
        while running and running[0][0] < step:
            _, ended = heapq.heappop(running)
            cluster.remove(ended)
            allocated -= ended.gpus
        job = original.jobs[int(random.integers(len(original.jobs)))]
        end = max(step, 0) + random.exponential(lifetime)
        placement = cluster.place(job.listed)
        if placement.node:
            heapq.heappush(running, (end, placement))
            allocated += placement.gpus
        if step >= _WARM_UP * lifetime:
            samples.append(allocated)
            if job.gpus > 1:
                multi_gpu.append(bool(placement.node))
    return Outcome(100 * fmean(samples) / capacity, sum(multi_gpu), len(multi_gpu))


def measure_waiting(original: Workload, policy: str, load_percent: float, seed: int) -> Outcome:
    """The same pods, but one that is refused waits. It leaves when it would have, run or not."""
    random, capacity = np.random.default_rng(seed), original.capacity
    lifetime = _lifetime(original, load_percent)
    nodes = [original.nodes[at] for at in random.permutation(len(original.nodes))]
    cluster = _with_waiting(policy, original._replace(nodes=nodes), original)
    ends: list[tuple[float, str]] = []
    running: dict[str, Placement] = {}
    allocated, samples, multi_gpu = 0.0, [], {}
    for step in range(-lifetime, (_WARM_UP + _MEASURED) * lifetime):
        cluster.advance(max(step, 0) * _LIFETIME_S / lifetime)
        while ends and ends[0][0] < step:
            if ended := running.pop(uid := heapq.heappop(ends)[1], None):
                cluster.remove(ended)
                allocated -= ended.gpus
            else:
                cluster.end(uid)
        job = original.jobs[int(random.integers(len(original.jobs)))]
        (uid,) = cluster.submit(f"{step + lifetime:08}", "default", job.listed)
        heapq.heappush(ends, (max(step, 0) + random.exponential(lifetime), uid))
        if step >= _WARM_UP * lifetime and job.gpus > 1:
            multi_gpu[uid] = False
        for placement in cluster.settle():
            running[placement.uid] = placement
            allocated += placement.gpus
            if placement.uid in multi_gpu:
                multi_gpu[placement.uid] = True
        if step >= _WARM_UP * lifetime:
            samples.append(allocated)
    return Outcome(100 * fmean(samples) / capacity, sum(multi_gpu.values()), len(multi_gpu))


def _lifetime(original: Workload, load_percent: float) -> int:
    return round(load_percent / 100 * original.capacity / fmean(job.gpus for job in original.jobs))


def _with_waiting(policy: str, workload: Workload, original: Workload) -> Retrying | Cluster:
    for name in get_args(PolicyName):
        if policy == name:
            return Cluster(workload.nodes, make_policy(name))
    baseline = contender(policy, workload, original)
    assert isinstance(baseline, Baseline)
    return Retrying(baseline)


def meets_goal(outcomes: dict[str, Outcome]) -> bool:
    """As much allocated as FGD and BestFit, and as many multi-GPU pods admitted as FGD."""
    best_fit, fgd, ours = (outcomes[name] for name in COMPARED)
    most = max(best_fit.allocated_percent, fgd.allocated_percent)
    # Policies that refuse nothing differ by rounding errors alone.
    allocates = ours.allocated_percent >= most - 1e-6
    return allocates and ours.multi_gpu_admitted >= fgd.multi_gpu_admitted


def main() -> None:
    parser = arguments(__doc__, "42-44")
    parser.add_argument("--loads", nargs="+", type=int, default=(90, 100, 110), help="in percent")
    parser.add_argument("--queue", action="store_true", help="let refused pods wait")
    parser.add_argument("--every", type=int, default=1, help="keep one node in so many")
    args = parser.parse_args()
    play = measure_waiting if args.queue else measure
    print("Percent of GPUs allocated, and multi-GPU pods admitted.\n")
    columns = ("Pod list", "Load", *args.policies, "Multi-GPU pods", "Goal")
    print("|", " | ".join(columns), "|\n" + "| --- " * len(columns) + "|")
    missed = False
    for trace in args.lists:
        original = load(args.trace, trace)
        original = original._replace(nodes=original.nodes[:: args.every])
        for percent in args.loads:
            outcomes = {}
            for policy in args.policies:
                runs = [play(original, policy, percent, seed) for seed in args.seeds]
                outcomes[policy] = Outcome(*map(fmean, zip(*runs, strict=True)))
            goal = ""
            if outcomes.keys() >= set(COMPARED):
                goal = "met" if meets_goal(outcomes) else "MISSED"
            missed |= goal == "MISSED"
            cells = [
                f"{o.allocated_percent:.2f}, {o.multi_gpu_admitted:.0f}" for o in outcomes.values()
            ]
            arrived = f"{outcomes[args.policies[0]].multi_gpu_arrived:.0f}"
            print("|", " | ".join((trace, f"{percent}%", *cells, arrived, goal)), "|", flush=True)
    sys.exit(missed)


if __name__ == "__main__":
    try:
        main()
    except GpubusError as error:
        sys.exit(f"churn: {error}")

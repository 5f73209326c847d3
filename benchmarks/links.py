"""How well connected the cards are that pods get, and what choosing them costs."""

import argparse
import random
import sys
import time
from collections.abc import Sequence
from itertools import combinations, product
from statistics import fmean, median

import msgspec

from consumers.placement.policies import make_policy
from gpubus.inputs.boards import links_of
from gpubus.inputs.nodes import GpuSpec, NodeSpec
from gpubus.inputs.pods import ListedPod
from gpubus.replay.cluster import Cluster, Placement
from pipeline.kube.objects import Pod
from pipeline.links import nvlinks_between, pcie_between
from pipeline.request import DEFAULT_POLICY, GPU_RESOURCE

_SIZES = (1, 2, 4)
_LEAVING = 0.25
_LEAST_SCORE, _MOST_UNLINKED, _MOST_COST = 0.9, 0.03, 3.0
_NODES, _ROUNDS, _DECISIONS = 100, 5, 200


def _node(name: str, model: str, cards: int, *, linked: bool = True) -> NodeSpec:
    gpu = GpuSpec(model=model, memory_mib=32768, nvlinks=None if linked else {})
    return NodeSpec(name=name, gpus=(gpu,) * cards)


def _pod(cards: int) -> ListedPod:
    container = {"name": "main", "resources": {"limits": {GPU_RESOURCE: str(cards)}}}
    manifest = {"metadata": {"name": "p"}, "spec": {"containers": [container]}}
    return ListedPod("p", msgspec.convert(manifest, Pod))


def quality(requests: int, seed: int, *, linked: bool, full: bool) -> tuple[float, float]:
    """The mean score of sets, of the best of their size; and the part of pairs with no NVLink.

    Before each request some pods leave, and one that does not fit is dropped. On a `full` node
    pods leave only until it fits. Scores are those of NVIDIA's go-gpuallocator.
    """
    ends = list(enumerate(links_of(_node("dgx", "V100M32", 8).gpus)))

    def score(cards: Sequence[int]) -> int:
        pairs = combinations([ends[card] for card in cards], 2)
        return sum(100 * nvlinks_between(*pair) + 60 - (pcie_between(*pair) or 0) for pair in pairs)

    best = {size: max(map(score, combinations(range(8), size))) for size in _SIZES}
    # On one node of equal cards every policy leaves the choice to the links, and this is quickest.
    cluster = Cluster([_node("dgx", "V100M32", 8, linked=linked)], make_policy("binpack"))
    chance, pods = random.Random(seed), {size: _pod(size) for size in _SIZES}
    running: list[Placement] = []

    def has_room(size: int) -> bool:
        return sum(len(each.cards) for each in running) + size <= 8

    scores, unlinked = [], []
    for size in chance.choices(_SIZES, k=requests):
        for each in [] if full else [each for each in running if chance.random() < _LEAVING]:
            running.remove(each)
            cluster.remove(each)
        while full and not has_room(size):
            cluster.remove(running.pop(chance.randrange(len(running))))
        if not has_room(size):
            continue
        running.append(cluster.place(pods[size]))
        if size > 1:
            scores.append(score(running[-1].cards) / best[size])
        if size == 2:
            unlinked.append(not nvlinks_between(*(ends[card] for card in running[-1].cards)))
    return fmean(scores), fmean(unlinked)


def cost(seed: int) -> tuple[float, float, float]:
    """CPU seconds to place 8 of 16 switched cards, and one card with no links; and their ratio."""
    chance, arms = random.Random(seed), []
    for size, linked in ((8, True), (1, False)):
        nodes = [_node(f"n{number}", "H100", 16, linked=linked) for number in range(_NODES)]
        cluster = Cluster(nodes, make_policy(DEFAULT_POLICY))
        singles = [cluster.place(_pod(1)) for _ in range(16 * _NODES)]
        for each in chance.sample(singles, 12 * _NODES):  # The free cards differ from node to node.
            cluster.remove(each)
        arms.append((cluster, _pod(size), [cluster.place(_pod(size)) for _ in range(_NODES // 2)]))
    rounds = []
    for _ in range(1 + _ROUNDS):
        spent = []
        for cluster, pod, running in arms:
            started = time.process_time()
            for _ in range(_DECISIONS):
                cluster.remove(running.pop(chance.randrange(len(running))))
                running.append(cluster.place(pod))
                assert running[-1].node
            spent.append((time.process_time() - started) / _DECISIONS)
        rounds.append((*spent, spent[0] / spent[1]))
    several, one, ratio = map(median, zip(*rounds[1:], strict=True))
    return several, one, ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=42)
    args = parser.parse_args()
    print("| On a DGX-1 | Mean score, of the best | Pairs with no NVLink |\n" + "| --- " * 3 + "|")
    for full, linked in product((True, False), (False, True)):
        score, unlinked = quality(args.requests, args.seed, linked=linked, full=full)
        name = ("By links" if linked else "Index order") + ", always full" * full
        print(f"| {name} | {score:.1%} | {unlinked:.1%} |", flush=True)
    print(f"| Target | {_LEAST_SCORE:.0%} | {_MOST_UNLINKED:.0%} |")
    several, one, ratio = cost(args.seed)
    print(
        f"\n8 of 16 cards: {several * 1000:.2f} ms; one card without links: {one * 1000:.2f} ms; "
        f"{ratio:.2f} times as much, against a target of {_MOST_COST:g}"
    )
    sys.exit(score < _LEAST_SCORE or unlinked > _MOST_UNLINKED or ratio > _MOST_COST)


if __name__ == "__main__":
    main()

"""How some cards are divided among sibling teams."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple


class Claimant(NamedTuple):
    guarantee: int
    demand: int
    weight: int
    rank: int = 0


def divide(amount: int, claimants: Sequence[Claimant], step: int = 1) -> list[int]:
    """KAI's arithmetic. The claimants come with the oldest first.

    Each has as much of its guarantee as it wants. The rest goes to the highest rank first, and
    within one by weight in whole steps. Odd steps go to the largest remainders.
    """
    shares = [min(each.guarantee, each.demand) for each in claimants]
    left = amount - sum(shares)
    wanting = [at for at, each in enumerate(claimants) if each.weight and each.demand > shares[at]]
    wanting.sort(key=lambda at: -claimants[at].rank)
    for _, band in groupby(wanting, key=lambda at: claimants[at].rank):
        if left <= 0:
            break
        lacks = {at: claimants[at].demand - shares[at] for at in band}
        weight = sum(claimants[at].weight for at in lacks)
        for at in sorted(lacks, key=lambda at: lacks[at] / claimants[at].weight):
            if lacks[at] * weight > left * claimants[at].weight:
                break
            shares[at] += lacks[at]
            left, weight = left - lacks.pop(at), weight - claimants[at].weight
        parts = {at: divmod(left * claimants[at].weight, weight * step) for at in lacks}
        left -= sum(steps * step for steps, _ in parts.values())
        for at in sorted(parts, key=lambda at: -parts[at][1]):
            odd = min(step, left, lacks[at] - parts[at][0] * step)
            shares[at] += parts[at][0] * step + odd
            left -= odd
    return shares

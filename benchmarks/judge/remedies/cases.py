"""The judge's cases, with the mishaps that `why` has remedies for, and the moment to ask."""

from dataclasses import dataclass, replace
from random import Random

from benchmarks.judge.case import GPU_TYPE, POOL, Case, Create, Json, merged
from benchmarks.judge.generator import generate
from benchmarks.judge.pods import read_pod
from benchmarks.judge.tree_generator import generate_flood, generate_tree

_FAMILIES = (generate, generate_tree) * 4 + (generate, generate_flood)
_CORDONED_NODE, _CORDONED_CARD, _SLIP, _MISSING_MEMBER = 0.12, 0.12, 0.03, 0.06


@dataclass(frozen=True)
class Trial:
    case: Case
    earliest: int = 0
    """The question comes after this step, or else after the first later one at which pods wait."""
    choice: int = 0
    """Which of the waiting pods it is about, counted round and round."""
    cordoned_nodes: tuple[str, ...] = ()
    cordoned_cards: tuple[tuple[str, int], ...] = ()
    one_by_one: bool = False
    """Whether the pods that stop after the remedy are gone in turn, or all at once."""


def draw(seed: int) -> Trial:
    random, case = Random(f"remedies-{seed}"), _FAMILIES[seed % len(_FAMILIES)](seed)
    steps = [_mishap(step, random) if isinstance(step, Create) else step for step in case.steps]
    one, other = random.sample([node for node in case.nodes if node.cards], 2)
    return Trial(
        replace(case, steps=steps),
        random.randrange(len(steps) // 2, len(steps)),
        random.randrange(1000),
        (one.name,) * (random.random() < _CORDONED_NODE),
        ((other.name, random.randrange(other.cards)),) * (random.random() < _CORDONED_CARD),
        random.random() < 0.5,
    )


def _mishap(step: Create, random: Random) -> Create:
    """A slip of the pen in a workload's selector or model, or a gang's member that comes gated."""
    last = read_pod(step.pods[-1])
    patch: Json
    if last.ask.cards and random.random() < _SLIP:
        patch = random.choice(
            [
                {"spec": {"nodeSelector": {POOL: f"{last.selector[POOL]}x"}}},
                {"metadata": {"annotations": {GPU_TYPE: "H1000"}}},
            ]
        )
        return Create(tuple(merged(p, patch) if read_pod(p).ask.cards else p for p in step.pods))
    if last.gang and random.random() < _MISSING_MEMBER:
        patch = {"spec": {"schedulingGates": [{"name": "example.com/approval"}]}}
        return Create((*step.pods[:-1], merged(step.pods[-1], patch)))
    return step

"""A selector or a model that matches nothing, and the nearest that does."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from functools import lru_cache, reduce
from typing import NamedTuple

from msgspec.structs import replace

from consumers.explain.answers import Step
from pipeline.kube.objects import Node
from pipeline.kube.selectors import NodeRules, NodeTerm, Requirement
from pipeline.request import CardFilter

_ALIKE = 0.6
"""Texts that are less alike than this are not taken for a slip of the pen."""
_LISTED = 5
_MOST_WORDS = 40
"""A selector with more keys and values gets no correction, as each is compared with each node."""
_NAME = "metadata.name"
_ANY_NAME = Requirement(_NAME, "Exists")


class Selection(NamedTuple):
    meant: set[str]
    """The nodes that the selector allows, or else those that it misses most narrowly."""
    cause: str = ""


class ModelMiss(NamedTuple):
    cause: str
    step: Step | None = None
    cards: CardFilter = CardFilter()
    """After the step."""


@lru_cache(maxsize=4096)
def _likeness(one: str, other: str) -> float:
    return SequenceMatcher(None, one.lower(), other.lower()).ratio()


def _some(texts: Iterable[str]) -> str:
    ordered = sorted(texts)
    more = len(ordered) - _LISTED
    return ", ".join(ordered[:_LISTED]) + (f" and {more} more" if more > 0 else "")


def selection(rules: NodeRules, traits: Mapping[str, Node], with_gpus: Sequence[str]) -> Selection:
    allowed = {name for name, node in traits.items() if not rules.obstacle(Node(node.metadata))}
    if meant := allowed.intersection(with_gpus):
        return Selection(meant)
    if not with_gpus:
        return Selection(meant, "no node has a gpubus agent that has reported")
    if allowed:
        text = f"its node selector allows only nodes with no GPU agent: {_some(allowed)}"
        return Selection(meant, text)
    terms = _terms_to_correct(rules)
    corrections = {name: _nearest(terms, traits[name]) for name in with_gpus}
    least, first = min(corrections.values(), key=lambda found: found[0])
    meant = {name for name, (far, steps) in corrections.items() if (far, steps) == (least, first)}
    if not first:
        return Selection(meant, "its node affinity matches no node")
    together = "" if all(_nowhere(s, terms, traits) for s in first) else " together with the rest"
    cause = f"no node matches {' and '.join(str(s.old) for s in first)}{together} in its selector"
    if nearest := [step.new for step in first if step.new]:
        cause += f"; the nearest is {' and '.join(nearest)}, on {_some(meant)}"
    return Selection(meant, cause)


def corrections_for(rules: NodeRules, node: Node) -> list[Step]:
    """After them its selector and affinity allow the node."""
    return _nearest(_terms_to_correct(rules), node)[1]


def _terms_to_correct(rules: NodeRules) -> list[list[tuple[Requirement, bool]]]:
    terms = list(_terms(rules))
    words = sum(1 + len(each.values) for term in terms for each, _ in term)
    return terms if words <= _MOST_WORDS else []


def _nearest(
    terms: Iterable[list[tuple[Requirement, bool]]], node: Node
) -> tuple[float, list[Step]]:
    found = (_corrections(term, node) for term in terms)
    return min(found, key=lambda each: each[0], default=(0.0, []))


def _terms(rules: NodeRules) -> Iterator[list[tuple[Requirement, bool]]]:
    """The alternatives. Each requirement comes with whether it is about the node's name."""
    plain = [(Requirement(k, "In", (v,)), False) for k, v in rules.node_selector.items()]
    required = rules.affinity.node_affinity.required_during_scheduling_ignored_during_execution
    if required is None:
        yield plain
    for term in required.node_selector_terms if required else ():
        own = [(each, False) for each in term.match_expressions]
        if own := own + [(each, True) for each in term.match_fields]:
            yield plain + own


def _facts(node: Node, by_name: bool) -> Mapping[str, str]:
    return {_NAME: node.metadata.name} if by_name else node.metadata.labels or {}


def _written(wanted: Requirement) -> str:
    if wanted.operator == "In" and len(wanted.values) == 1:
        return f"{wanted.key}={wanted.values[0]}"
    return f"{wanted.key} {wanted.operator} {','.join(wanted.values)}".strip()


def corrected(rules: NodeRules, old: str, new: str | None) -> NodeRules:
    """The rules after a `select` step, which writes one requirement in place of another."""
    key, is_pair, value = (new or "").removesuffix(" Exists").partition("=")
    instead = [Requirement(key, "In", (value,)) if is_pair else Requirement(key, "Exists")]

    def mended(term: list[tuple[Requirement, bool]]) -> NodeTerm:
        kept = [(each, by_name) for each, by_name in term if _written(each) != old]
        wrong = {by_name for each, by_name in term if _written(each) == old and new}
        kept += [(each, by_name) for each in instead for by_name in wrong]
        # A term without requirements would match no node.
        fields = [each for each, by_name in kept if by_name] or [_ANY_NAME]
        return NodeTerm(tuple(each for each, by_name in kept if not by_name), tuple(fields))

    return rules.with_terms(map(mended, _terms(rules)))


def without(rules: NodeRules, unwanted: Iterable[Requirement]) -> NodeRules:
    return reduce(lambda left, each: corrected(left, _written(each), None), unwanted, rules)


def _nowhere(
    step: Step, terms: Sequence[list[tuple[Requirement, bool]]], traits: Mapping[str, Node]
) -> bool:
    wanted, by_name = next(e for term in terms for e in term if _written(e[0]) == step.old)
    return not any(wanted.holds(_facts(node, by_name)) for node in traits.values())


def _corrections(term: Sequence[tuple[Requirement, bool]], node: Node) -> tuple[float, list[Step]]:
    """How far the node is from matching, and what to write instead."""
    far, steps = 0.0, []
    for wanted, by_name in term:
        if wanted.holds(labels := _facts(node, by_name)):
            continue
        old, (alike, new) = _written(wanted), _nearest_label(wanted, labels)
        text = f"change {old} to {new} in" if new else f"drop {old} from"
        steps.append(Step("select", f"{text} its node selector or affinity", old=old, new=new))
        far += 2 - alike
    return far, steps


def _nearest_label(wanted: Requirement, labels: Mapping[str, str]) -> tuple[float, str | None]:
    best: tuple[float, str | None] = (0.0, None)
    if wanted.operator not in ("In", "Exists"):
        return best
    for key in [wanted.key] if wanted.key in labels else labels:
        value = max((_likeness(each, labels[key]) for each in wanted.values), default=1.0)
        # Keys of one vendor are all alike, so another key counts only with a like value.
        if key == wanted.key or min(value, _likeness(wanted.key, key)) >= _ALIKE:
            alike = (_likeness(wanted.key, key) + value) / 2
            new = f"{key}={labels[key]}" if wanted.values else f"{key} Exists"
            best = (alike, new) if alike > best[0] else best
    return best


def model_miss(cards: CardFilter, models: Collection[str]) -> ModelMiss | None:
    """`models` has those of the cards on the nodes that the pod is meant for."""
    if not models or any(map(cards.allows_model, models)):
        return None
    names = {model.strip().removeprefix("NVIDIA ") for model in models}
    if not (wanted := cards.models or cards.model_parts):
        return ModelMiss(f"it excludes every model that its nodes have: {_some(names)}")
    asked = " or ".join(map(repr, wanted))
    cause = f"no GPU on the nodes that it accepts is of the model {asked}"
    alike, old, name = max(
        (_likeness(old.removeprefix("nvidia "), text), old, name)
        for old in wanted
        for name in names
        for text in (name, *name.replace("-", " ").split())
    )
    fixed = with_model(cards, name)
    if alike < _ALIKE or not any(map(fixed.allows_model, models)):
        return ModelMiss(f"{cause}; they have {_some(names)}")
    step = Step("model", f"write the model as {name!r} in its annotation", old=old, new=name)
    return ModelMiss(f"{cause}; the nearest is {name!r}", step, fixed)


def with_model(cards: CardFilter, name: str) -> CardFilter:
    return replace(cards, **{"models" if cards.models else "model_parts": (name.lower(),)})

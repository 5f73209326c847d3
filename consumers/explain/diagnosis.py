"""Why a pod fits no node, and what might change that. A public format: see docs/pending.md."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

from msgspec.structs import replace

from consumers.explain.answers import CardVerdict, Diagnosis, NodeVerdict, Obstacle, Remedy, Step
from consumers.explain.evaluating import being_removed, reasons_of, untolerated
from consumers.explain.fixes import fixes_on, rule_steps
from consumers.explain.misses import model_miss, selection
from consumers.explain.obstacles import LASTING, card_obstacles, numa_obstacle, pod_obstacles
from consumers.explain.smaller_requests import smaller_requests
from consumers.placement.fit import fit
from consumers.placement.fit.card import gap
from consumers.placement.index import Ints
from consumers.scheduler.scheduler import Scheduler
from consumers.state.nodes import CardState, NodeState
from consumers.state.pods import GpuPod
from consumers.state.refusals import QUOTA_REFUSALS, Refusal
from pipeline.kube.selectors import rules_of
from pipeline.request import ALL, Ask

SEARCHED_NODES = 12
"""Of each kind of obstacle, so many of the nearest nodes are searched for a remedy."""
_SAID_BY_NO_CARD = {
    Refusal.TOO_FEW,
    Refusal.TOGETHER,
    Refusal.TOO_COMPLEX,
    Refusal.WHOLE_ONLY,
    Refusal.KUBELET_PICKS,
}
_ANY_NODE = b'{"tolerations": [{"operator": "Exists"}]}'


class Diagnoser:
    def __init__(self, scheduler: Scheduler, pod: GpuPod) -> None:
        """The view must not charge the pod itself."""
        assert pod.request is not None
        self._view = view = scheduler.view
        self._evaluation = scheduler.evaluation
        self._evaluation.index.catch_up()
        traits = {name: kube.traits for name, kube in view.residents.nodes.items() if kube.traits}
        self._traits = traits
        self._pod, self._request, self._rules = pod, pod.request, rules_of(pod.rules)
        self._held = scheduler.ranking.against(scheduler.queue.job_of(pod), view.now)()
        self._nodes = [node for node in view.nodes() if node.refusal is not Refusal.NO_AGENT]
        self._rows = self._evaluation.rows([node.name for node in self._nodes])
        self._census = self._evaluation.census(pod)
        self._ruled_out = {n.name: self._evaluation.refusal(pod, n.name) for n in self._nodes}
        self._selection = selection(self._rules, traits, [node.name for node in self._nodes])
        self.meant = self._selection.meant
        meant = [node for node in self._nodes if node.name in self.meant]
        models = {card.card.model for node in meant for card in node.cards}
        self._model = model_miss(self._request.cards, models)

    def diagnose(self, nearest: int) -> Diagnosis:
        """It has no remedies, since only a rehearsal can show those."""
        reasons = self._own_reasons
        if fitting := [name for name, reason in reasons.items() if reason is None]:
            return Diagnosis(fitting_nodes=len(fitting), fits_on=fitting[:nearest])
        ranked = self._ranked
        nearest = min(nearest, len(self.meant) or nearest)
        others = Counter(str(reasons[node.name]) for node in ranked[nearest:])
        others += Counter({Refusal.NO_AGENT.value: len(self._traits) - len(self._nodes)})
        nodes = [self._verdict(node, str(reasons[node.name])) for node in ranked[:nearest]]
        return Diagnosis(nodes=nodes, other_nodes=dict(others), cause=self._cause(nodes))

    @cached_property
    def _own_reasons(self) -> dict[str, str | None]:
        return self._reasons(self._pod)

    @cached_property
    def _ranked(self) -> list[NodeState]:
        """The nodes that refuse it, the nearest first."""
        refusals = self._by_name(self._evaluation.cards.verdicts(self._request, self._rows))
        nodes = (node for node in self._nodes if self._own_reasons[node.name])
        return sorted(nodes, key=lambda node: self._distance(node, refusals[node.name]))

    def _cause(self, nearest: Sequence[NodeVerdict]) -> str | None:
        missed = [self._selection.cause, self._model.cause if self._model else ""]
        if any(missed) or not nearest:
            return "; and ".join(filter(None, missed)) or None
        node = nearest[0]
        cards = (each for card in node.gpus for each in card.obstacles)
        alike = (each for each in (*node.obstacles, *cards) if each.reason == node.reason)
        least = min(alike, key=lambda each: each.short or 0, default=None)
        detail = f" ({least.text})" if least and least.text != node.reason else ""
        narrowed = len(self.meant) < len(self._nodes)
        which = "nearest node that its selector allows" if narrowed else "nearest node"
        return f"on {node.name}, the {which}: {node.reason}{detail}"

    def _by_name(self, ranks: Ints) -> dict[str, Refusal | None]:
        found = reasons_of(self._nodes, self._rows, ranks)
        return {node.name: why for node, why in zip(self._nodes, found, strict=True)}

    def _reasons(self, pod: GpuPod) -> dict[str, str | None]:
        """Each node's first obstacle, in the order in which the scheduler meets them."""
        found = self._by_name(self._evaluation.judge(pod, self._rows, lambda: self._held))
        reasons: dict[str, str | None] = {}
        for node in self._nodes:
            why = self._ruled_out[node.name] or found[node.name]
            reasons[node.name] = str(why) if why else None
        return reasons

    def _stops_at(self, node: str, *claims: str) -> Refusal | None:
        """What would rule the node out if the pod accepted any, and had only these volumes."""
        pod = replace(self._pod, rules=_ANY_NODE, volume_claims=claims)
        return self._evaluation.refusal(pod, node)

    def _out_of_reach(self, node: str) -> list[str]:
        return [c for c in self._pod.volume_claims if self._stops_at(node, c) is Refusal.VOLUME]

    def _distance(self, node: NodeState, refusal: Refusal | None) -> tuple[float, ...]:
        """Nodes that its selector allows come first, and of those the ones that could ever do."""
        pod, emptied = self._pod, replace(node, host_free=node.host_total)
        far = bool(node.refusal) + 0.5 * bool(self._census.refusal(pod, node.name))
        far += 0.5 * (pod.host.exceeds(node.spare) + pod.host.exceeds(emptied.spare))
        for ask in self._request.asks if refusal else ():
            cards = sorted(self._card_distance(card, ask) for card in node.cards)
            far += sum(cards[: ask.count]) + 2 * max(0, ask.count - len(cards))
        other_model = self._model is not None and not any(
            self._model.cards.allows_model(card.card.model) for card in node.cards
        )
        unmeant, ruled_out = node.name not in self.meant, self._ruled_out[node.name]
        return unmeant, other_model, refusal in LASTING, bool(ruled_out), far

    def _card_distance(self, card: CardState, ask: Ask) -> float:
        wholes: dict[str | None, int] = {"MiB": ask.memory_on(card.usable_mib), "cores": ALL}
        far = 0.0
        for obstacle in card_obstacles(card, ask, self._request.cards):
            short, whole = obstacle.short or 1, wholes.get(obstacle.unit)
            far += (obstacle.reason in LASTING) + (short / whole if whole else short / (short + 1))
        return far

    def _verdict(self, node: NodeState, reason: str) -> NodeVerdict:
        own = [
            *(
                Obstacle(Refusal.VOLUME, f"it cannot reach the volume of the claim {claim}")
                for claim in self._out_of_reach(node.name)
            ),
            *dict.fromkeys(pod_obstacles(self._pod, node, self._census)),
        ]
        if (ruled_out := self._ruled_out[node.name]) and ruled_out is not Refusal.VOLUME:
            taints = ", ".join(untolerated(self._rules, self._traits[node.name]))
            text = f"tainted {taints}" if ruled_out == Refusal.TAINT else ruled_out
            own.insert(0, Obstacle(ruled_out, text))
        if reason == Refusal.RESERVED:
            whom = tuple(sorted({charge.pod for charge in self._held[node.name]})[:3])
            own.append(Obstacle(reason, f"its room is held for {', '.join(whom)}", pods=whom))
        if reason == Refusal.DRAIN_AHEAD and (kube := self._view.kube_node(node.name)):
            left_s = max(0, int(min(kube.drains_at.values()) - self._view.time_s))
            text = (
                f"its drain begins in {left_s} s; only a pod with a shorter activeDeadlineSeconds, "
                "or one that a controller replaces and no mark protects, starts there"
            )
            own.append(Obstacle(reason, text))
        if reason in QUOTA_REFUSALS:
            own.append(Obstacle(reason, reason))
        if node.refusal:
            own.append(Obstacle(node.refusal, node.refusal))
        refusal = fit(replace(node, refusal=None), self._request, gap)
        if node.units is not None and refusal is Refusal.NO_WHOLE_CARD:
            count = self._request.peak_count
            text = f"its device plugin has {node.units} device(s) free, not {count}"
            own.append(Obstacle(refusal, text, count - node.units, "GPUs"))
            return NodeVerdict(name=node.name, reason=reason, obstacles=own, gpus=[])
        cards = [self._card_verdict(card) for card in node.cards]
        if isinstance(refusal, Refusal) and cards:
            own += self._beyond_cards(node, refusal, sum(not card.obstacles for card in cards))
        return NodeVerdict(name=node.name, reason=reason, obstacles=own, gpus=cards)

    def _beyond_cards(self, node: NodeState, refusal: Refusal, usable: int) -> list[Obstacle]:
        """What is wrong with the cards taken together, that none of them shows alone."""
        count = max(ask.count for ask in self._request.asks)
        if refusal is Refusal.TOO_FEW and (short := count - len(node.cards)) > 0:
            return [Obstacle(refusal, f"has {len(node.cards)} GPU(s), not {count}", short, "GPUs")]
        if refusal is Refusal.NUMA:
            return [numa_obstacle(node.cards, self._request)]
        if refusal in _SAID_BY_NO_CARD or usable >= count:
            return [Obstacle(refusal, refusal)]
        if usable and self._request.names_profile:
            return [Obstacle(refusal, f"has room for fewer than {count} instances")]
        if usable:
            return [
                Obstacle(refusal, f"{usable} GPU(s) would do, not {count}", count - usable, "GPUs")
            ]
        return []

    def _card_verdict(self, card: CardState) -> CardVerdict:
        asks, obstacles = self._request.asks, []
        found = {ask.container: card_obstacles(card, ask, self._request.cards) for ask in asks}
        for container, own in found.items():
            for obstacle in own:
                common = all(obstacle in others for others in found.values())
                obstacles.append(obstacle if common else replace(obstacle, container=container))
        facts = card.card
        return CardVerdict(
            index=facts.index,
            uuid=facts.uuid,
            model=facts.model,
            free_mib=card.free_mib,
            obstacles=list(dict.fromkeys(obstacles)),
        )

    def ideas(self, check_time: Callable[[], None]) -> Iterator[Remedy]:
        """Changes to the pod or to one node after which it would fit, if need be once pods go."""
        fits, searched = not all(self._own_reasons.values()), Counter[object]()
        ranked = [] if fits and not self._pod.gang else self._ranked
        profiles = {p for node in ranked for card in node.cards for p in card.card.mig_profiles}

        def find(pod: GpuPod) -> str | None:
            check_time()
            return self._find(pod)

        yield from smaller_requests(self._pod, profiles, find) if not fits else ()
        for node in ranked:
            kind = self._own_reasons[node.name], all(card.in_service for card in node.cards)
            closed = being_removed(self._rules, self._traits[node.name])
            # A DaemonSet's pod is made for one node, and each of the others has its own.
            closed |= self._pod.daemon and node.name not in self.meant
            if searched[kind] < SEARCHED_NODES and not (closed or self._stops_at(node.name)):
                searched[kind] += 1
                check_time()
                yield from self._ideas_on(node.name)

    def _ideas_on(self, name: str) -> Iterator[Remedy]:
        facts, needed = self._view.facts(name), rule_steps(self._rules, self._traits[name])
        assert facts is not None
        for claim in self._out_of_reach(name):
            text = f"replace the claim {claim} with one whose volume {name} can reach"
            needed.append(Step("volume", text, old=claim))
        if self._model and self._model.step:
            for idea in fixes_on(facts, self._pod, [*needed, self._model.step], self._census):
                if all(step.kind != "any-card" for step in idea.steps):
                    yield idea
        yield from fixes_on(facts, self._pod, needed, self._census)

    def _find(self, pod: GpuPod) -> str | None:
        """A pod that had asked for a whole card would not be content with a MIG instance."""
        assert pod.request is not None
        pairs = zip(pod.request.asks, self._request.asks, strict=True)
        asks = (replace(new, mig=old.mig or False) if old.whole else new for new, old in pairs)
        pod = replace(pod, request=replace(pod.request, asks=tuple(asks)))
        return next((name for name, why in self._reasons(pod).items() if why is None), None)

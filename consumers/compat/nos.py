"""Keeps nos's status annotations on the nodes that carry its partitioning label."""

from collections import Counter
from urllib.parse import quote

from consumers.controllers.rounds import rounds
from consumers.state.facts import NodeFacts
from consumers.state.ledger import Stage
from consumers.state.nodes import NodeState
from consumers.state.view import View
from pipeline.kube.client import KubeClient
from pipeline.kube.failures import attempt
from pipeline.tasks import Outage

_PERIOD_S = 2.0


def status(facts: NodeFacts, node: NodeState) -> dict[str, str]:
    """Counts by card, profile and use. A share of whole GiB counts as an MPS slice."""
    counts: Counter[str] = Counter()
    for card in node.cards:
        for instance in card.card.mig_instances:
            use = "used" if instance.in_use or instance.slot in card.booked_instances else "free"
            # An annotation's key cannot hold a plus sign, and NVIDIA's plugin writes a dot too.
            counts[f"{card.card.index}-{instance.profile.replace('+', '.')}-{use}"] += 1
    for charge in facts.charges:
        if charge.stage is Stage.BOOKED and charge.assignment:
            for share in charge.assignment.shares():
                if share.mig is None and share.cores == 0 and share.memory_mib % 1024 == 0:
                    counts[f"{share.index}-{share.memory_mib // 1024}gb-used"] += 1
    return {f"{facts.kube.nos_prefix}{key}": str(count) for key, count in counts.items()}


async def mirror_nos_status(view: View, client: KubeClient) -> None:
    outage = Outage(__name__, "writing nos's status annotations")
    async for _ in rounds(view, _PERIOD_S):
        for name in view.nos_nodes():
            if (facts := view.facts(name)) is None or not facts.kube.nos_prefix:
                continue
            wanted = status(facts, view.node(name))
            if wanted != facts.kube.nos_status:
                patch = {"metadata": {"annotations": dict.fromkeys(facts.kube.nos_status) | wanted}}
                with attempt(outage):
                    await client.call("PATCH", f"/api/v1/nodes/{quote(name)}", patch)

"""Budgets that the cluster holds and gpubus does not enforce, in sentences for people."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from consumers.state.quotas import Quotas
from pipeline.quotas import KAI_QUEUE, QuotaKind

NAMED = 3
"""A note names no more objects than this."""
_UPGRADE = "give it the ClusterRole of this version's chart"


@dataclass
class Peers:
    queues: dict[tuple[str, str], Sequence[str]] = field(default_factory=dict)
    """The first few names of other schedulers' queues, by scheduler and kind."""
    forbidden: set[QuotaKind] = field(default_factory=set)
    """What the server may not read."""
    kai_unknown: str = ""
    """Why it cannot tell whether KAI runs."""

    def notes(self, quotas: Quotas) -> Iterator[str]:
        """Each has a cause and, after a semicolon, a cure."""
        if kinds := " or ".join(sorted(kind.resource for kind in self.forbidden)):
            yield f"The server may not read {kinds}, so it does not follow them; {_UPGRADE}."
        if quotas.kai_runs and any(kind == KAI_QUEUE for kind, _ in quotas.objects):
            shown = "so its Queues are shown and not enforced"
            if cause := self.kai_unknown:
                yield f"The server cannot tell whether KAI runs ({cause}), {shown}; {_UPGRADE}."
            else:
                yield f"KAI runs, {shown}; uninstall KAI to have gpubus take them over."
        for (scheduler, kind), names in self.queues.items():
            if names:
                some = ", ".join(names[:NAMED]) + " and more" * (len(names) > NAMED)
                yield (
                    f"gpubus does not enforce {scheduler}'s {kind}s ({some}), so they bind only "
                    f"work that {scheduler} itself admits; write a Team for each that should hold "
                    "for every pod."
                )

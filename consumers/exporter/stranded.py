"""Stranded memory: nobody has booked it or uses it, and yet an ordinary pod cannot have it."""

from enum import StrEnum

from consumers.state.nodes import CardState, NodeState
from pipeline.host import Host
from pipeline.mig import open_starts
from pipeline.request import ALL

_LEAST_MIB = 1024
_LEAST_HOST = Host(cpu_milli=500, memory_mib=512)


class Stranded(StrEnum):
    """Where several causes apply, the first counts."""

    NODE = "node"
    UNHEALTHY = "unhealthy"
    CORDONED = "cordoned"
    MIG = "mig"
    COMPUTE = "compute"
    SLOTS = "slots"
    SLIVER = "sliver"
    HOST = "host"


def why_stranded(node: NodeState, card: CardState) -> Stranded | None:
    """Why the card's free memory is stranded, if it is."""
    if node.refusal:
        return Stranded.NODE
    if card.card.fault:
        return Stranded.UNHEALTHY
    if card.cordon is not None:
        return Stranded.CORDONED
    if card.card.mig:
        table, taken = card.card.mig_profiles, card.instances
        if not any(open_starts(table, taken, profile) for profile in table):
            return Stranded.MIG
    elif card.load.cores >= ALL:
        return Stranded.COMPUTE
    if card.load.shares >= card.slots:
        return Stranded.SLOTS
    if card.load.shares and card.free_mib < _LEAST_MIB:
        return Stranded.SLIVER
    if _LEAST_HOST.exceeds(node.spare):
        return Stranded.HOST
    return None

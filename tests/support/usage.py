"""Usage samples for the fold."""

from pipeline.events import CardUsage, ForeignProcess, PodUsage, UsageSnapshot
from pipeline.topics import Topic
from tests.support.world import SEEING


def sample(
    world, *, foreign=0, more=0, mps=0, attributed=True, index=0, uids=None, current=SEEING, **names
):
    """Fold a sample of one card of node `a`. Pods' MiB are given by name, or by UID."""
    pods = {f"uid-{name}": mib for name, mib in names.items()} | (uids or {})
    listed = tuple(PodUsage(uid=uid, memory_mib=mib) for uid, mib in pods.items())
    usage = CardUsage(
        uuid=f"a-{index}",
        memory_used_mib=sum(pods.values()) + foreign + more + mps,
        pods=listed if attributed else None,
        foreign=(ForeignProcess(pid=9, memory_mib=foreign),) if foreign else (),
        mps_mib=mps,
    )
    world.tick(
        world.agents["a"].record(Topic.USAGE, UsageSnapshot, 0, cards=(usage,)), current=current
    )

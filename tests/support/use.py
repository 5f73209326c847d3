"""Running pods and dated usage samples for the fold."""

from datetime import UTC, datetime

from pipeline.events import CardUsage, PodUsage, UsageSnapshot
from pipeline.topics import Topic
from tests.support.manifests import pod
from tests.support.world import SEEING


def run_pod(world, name, **asked):
    world.schedule(pod(name, **asked))
    start(world, name)


def start(world, name):
    stamp = datetime.fromtimestamp(world.wall_ms // 1000, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    world.update(name, status={"startTime": stamp})


def card_usage(percent, uuid="a-0", *, facts=None, **pods):
    """Pods are given by name, as (MiB, percent)."""
    listed = tuple(
        PodUsage(uid=f"uid-{name}", memory_mib=mib, utilization_percent=load)
        for name, (mib, load) in pods.items()
    )
    used = sum(each.memory_mib for each in listed)
    fields = {"memory_used_mib": used, "utilization_percent": percent, "pods": listed}
    return CardUsage(uuid=uuid, **fields | (facts or {}))


def report(world, *cards, times=1, every=10, node="a", current=SEEING):
    """Let time pass, with a sample after each step."""
    for _ in range(times):
        world.now += every
        agent = world.agents[node]
        sample = agent.record(Topic.USAGE, UsageSnapshot, world.wall_ms, cards=cards)
        world.tick(sample, agent.heartbeat(world.wall_ms), current=current)

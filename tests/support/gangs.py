"""Takes a gang through a `World`."""

import json

from pipeline.assignment import ASSIGNMENT_ANNOTATION
from pipeline.gangs import PLAN_ANNOTATION
from tests.support.manifests import waiter


def members(gang, count, size=None, **options):
    return [waiter(f"{gang}{n}", gang=gang, size=size or count, **options) for n in range(count)]


def gather(world, manifests):
    return [set(world.filter(manifest).refused.values()) for manifest in manifests]


def commit(world, manifests, bound=None):
    """Filter them all, commit, and let the watch show the first `bound` Bindings."""
    nodes = [world.filter(manifest).passed[0] for manifest in manifests]
    plan = world.scheduler.plans.of(f"uid-{manifests[0]['metadata']['name']}")
    cards = world.placer.begin_gang_bind(plan, now=world.now)
    for position, (manifest, node) in enumerate(list(zip(manifests, nodes, strict=True))[:bound]):
        name = manifest["metadata"]["name"]
        notes = world.manifests[name]["metadata"]["annotations"]
        notes[ASSIGNMENT_ANNOTATION] = cards[f"uid-{name}"].to_json()
        notes |= {} if position else {PLAN_ANNOTATION: json.dumps(plan.nodes)}
        world.update(name, spec={"nodeName": node})
    world.scheduler.plans.finish(plan)
    world.due()
    return nodes

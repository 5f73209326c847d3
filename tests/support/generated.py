"""The differential test's clusters, in a view, with no API server."""

import msgspec

from benchmarks.differential_cases import generate
from consumers.state.volumes import Volume, VolumeClaim
from pipeline.kube.objects import Named, Node
from pipeline.kube.templates import pod_of
from tests.support.world import World


def case_of(seed, nodes=5, probes=12):
    case = generate(seed, nodes, probes)
    for manifest in (*case.residents, *case.probes):
        manifest |= pod_of(manifest | {"kind": "Pod"})
    return case


def world_of(case):
    """Its probes are not in it."""
    world = World(policy="binpack")
    view = world.view
    for name, labels in case.namespace_labels.items():
        metadata = {"name": name, "labels": {key: text for key, text in labels.items() if text}}
        view.namespace_seen(name, msgspec.convert({"metadata": metadata}, Named))
    for node in case.nodes:
        if "nvidia.com/gpu" in node["status"]["allocatable"]:
            world.add_node(node["metadata"]["name"], 100)
        view.node_seen(msgspec.convert(node, Node))
    for volume, claim in zip(case.volumes, case.claims, strict=True):
        view.volumes.volume_seen(volume["metadata"]["name"], msgspec.convert(volume, Volume))
        key = "{namespace}/{name}".format(**claim["metadata"])
        view.volumes.claim_seen(key, msgspec.convert(claim, VolumeClaim))
    for manifest in case.residents:
        world.offer(manifest)
    return world

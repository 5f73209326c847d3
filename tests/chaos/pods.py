"""Pods as a watch of the API server shows them, for planting violations."""

import copy
import json

from benchmarks.audit import BOOKING
from benchmarks.chaos.auditor import Auditor
from benchmarks.chaos.facts import CLAIM
from gpubus.sim.node import SimulatedNode
from tests.support.manifests import waiter
from tests.support.service import node

NODES = {name: SimulatedNode(node(name, 1000), bus=None) for name in "abc"}


def nodes(names):
    return [NODES[name].manifest("") for name in names]


def cluster(names, *pods, **rules):
    auditor = Auditor(nodes(names), **rules)
    for manifest in pods:
        auditor.seen(manifest, 0)
    return auditor


def quota(team, **spec):
    key = "limits.nvidia.com/gpumem" if "hard" in spec else "nvidia.com/gpumem"
    return {"metadata": {"namespace": team}, "spec": {s: {key: n} for s, n in spec.items()}}


def waiting(name, mib, claim=None, team="default", **options):
    manifest = waiter(name, mem=mib, **options) | {"status": {"phase": "Pending"}}
    manifest["metadata"] |= {"namespace": team, "uid": f"uid-{name}"}
    manifest["metadata"]["annotations"] |= {CLAIM: claim} if claim else {}
    return manifest


def bound(name, mib, on="a", **options):
    manifest = waiting(name, mib, **options)
    share = {"uuid": NODES[on].nvml.cards[0].uuid, "memory_mib": mib, "cores": 0}
    manifest["metadata"]["annotations"][BOOKING] = json.dumps({"containers": {"main": [share]}})
    manifest["spec"]["nodeName"] = on
    manifest["status"]["conditions"] = [{"type": "Ready", "status": "True"}]
    return manifest


def edited(manifest, part, **fields):
    manifest = copy.deepcopy(manifest)
    manifest[part] |= fields
    return manifest


def stop(auditor, name, now):
    """Its owner deletes it."""
    auditor.dismissed.add(name)
    auditor.seen(edited(auditor.pods[name], "metadata", deletionTimestamp="now"), now)


def evict(auditor, name, now, whom=None, reason="Preempted"):
    marked = edited(auditor.pods[name], "status", conditions=[{"type": "DisruptionTarget"}])
    auditor.seen(edited(marked, "metadata", deletionTimestamp="now"), now)
    if whom:
        about = {"reason": reason, "involvedObject": {"name": name}}
        auditor.evictions.event(about | {"message": f"Evicted to make room for default/{whom}"})


def found(auditor):
    return {kind: list(pods) for kind, pods in auditor.violations.items() if pods}

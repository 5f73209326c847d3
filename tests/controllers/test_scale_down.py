"""Busy `share` nodes are marked for the autoscalers, in a real API server."""

import pytest

from consumers.controllers import scale_down
from tests.support.cluster import args, binding
from tests.support.manifests import pod
from tests.support.servers import until
from tests.support.service import node, service

AUTOSCALER = "cluster-autoscaler.kubernetes.io/scale-down-disabled"
KARPENTER = "karpenter.sh/do-not-disrupt"
WRITTEN = "gpubus.io/scale-down-guard"
BOTH = {AUTOSCALER: "true", KARPENTER: "true", WRITTEN: f"{AUTOSCALER},{KARPENTER}"}
EDITS = {
    "an operator's false stands": ({AUTOSCALER: "false"}, True, {KARPENTER: "true", WRITTEN: KARPENTER}),
    "what was removed comes back": ({KARPENTER: "true", WRITTEN: BOTH[WRITTEN]}, True, {AUTOSCALER: "true"}),
    "what an operator changed is theirs": (BOTH | {KARPENTER: "false"}, False, {AUTOSCALER: None, WRITTEN: None}),
    "without our list nothing is ours": ({AUTOSCALER: "true", KARPENTER: "true"}, False, {}),
    "the list cannot name other keys": ({WRITTEN: "other"}, False, {WRITTEN: None}),
    "a guarded node needs no write": (BOTH, True, {}),
}  # fmt: skip


@pytest.mark.parametrize(("marks", "busy", "want"), EDITS.values(), ids=list(EDITS))
def test_only_our_own_annotations_are_touched(marks, busy, want):
    assert scale_down._edit(marks, busy=busy) == want


async def test_a_node_is_guarded_for_as_long_as_it_holds_a_booking(plane, api, monkeypatch):
    monkeypatch.setattr(scale_down, "_PERIOD_S", 0.05)
    nodes = [node("a", 8192, mode="observe"), *(node(name, 8192) for name in "bcd")]

    async def become(**want):
        async def matches():
            found = {
                each["metadata"]["name"]: {
                    key: value
                    for key, value in each["metadata"].get("annotations", {}).items()
                    if key in BOTH
                }
                for each in await cluster.items("/api/v1/nodes")
            }
            return found == {name: want.get(name, {}) for name in "abcd"}

        await until(matches)

    kept = {AUTOSCALER: "true"}
    async with service(plane, api, nodes) as cluster:
        await api.call("PATCH", "/api/v1/nodes/c", {"metadata": {"annotations": kept}})
        for name in "abc":
            (created,) = await cluster.create(pod(name, gpu=1))

            async def fits(created=created, name=name):
                return (await cluster.verb("filter", args(created, name))).get("NodeNames")

            await until(fits)
            assert not (await cluster.verb("bind", binding(created, name))).get("Error")
        await become(b=BOTH, c=kept | {KARPENTER: "true", WRITTEN: KARPENTER})
        await cluster.delete("c", gracePeriodSeconds=0)
        await become(b=BOTH, c=kept)
    async with service(plane, api, nodes, allow_scale_down=True) as cluster:
        await become(c=kept)

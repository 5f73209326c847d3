"""kube-scheduler asks about a preemptor again after every eviction, while more victims are due."""

import pytest

from tests.support.quotas import Teams, elastic, member

CARD = 16384
VICTIMS = {
    "whole cards": (8, {"gpu": 1}, 8, {"gpu": 8}),
    "shares of one card": (1, {"mem": 1024}, 16, {"gpu": 1}),
    "shares for a share": (1, {"mem": 1024}, 16, {"mem": CARD - 1}),
    "shares of many cards": (8, {"mem": 4096}, 32, {"gpu": 8}),
}


class Retrying(Teams):
    def __init__(self, *quotas):
        super().__init__(*quotas)
        self.waiting = []

    async def call(self, method, path, body=None, **options):
        for manifest in self.waiting:
            self.filter(manifest)
        return await super().call(method, path, body, **options)


@pytest.mark.parametrize("cause", ["priority", "reclaim"])
@pytest.mark.parametrize(("cards", "small", "count", "large"), VICTIMS.values(), ids=list(VICTIMS))
async def test_all_victims_go_in_one_round_and_the_pod_starts(cause, cards, small, count, large):
    rig = Retrying(*([elastic("o", 16 * cards), elastic("b", 0)] if cause == "reclaim" else []))
    rig.node("n", [CARD] * cards, *(member(f"b{n}", **small) for n in range(count)))
    owner = member("owner", priority=1000 if cause == "priority" else 0, **large)
    rig.waiting.append(owner)
    assert rig.filter(owner) == []
    await rig.run(1)
    assert len(rig.evicted) == count
    for name in rig.evicted:
        rig.world.view.pod_gone(f"uid-{name}")
    assert rig.filter(owner) == ["n"]


async def test_so_do_those_of_a_gang():
    rig = Retrying()
    for node in "mn":
        rig.node(node, [CARD] * 8, *(member(f"b{node}{n}", gpu=1) for n in range(8)))
    rig.waiting += [member(f"o{n}", priority=1000, gpu=8, gang="g", size=2) for n in range(2)]
    for manifest in rig.waiting:
        rig.filter(manifest)
    await rig.run(1)
    assert len(rig.evicted) == 16

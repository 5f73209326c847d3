"""A replacement does not wait for ever for members that succeeded and were then deleted."""

import pytest

from consumers.controllers.gangs import GangController
from tests.support.manifests import gang_labels
from tests.support.operators import Operators, job_set, replicated, template


class NoPods:
    async def call(self, *_, **__):
        return b'{"metadata": {}, "items": []}'


@pytest.mark.parametrize(("labels", "nodes"), [({}, "aa"), (gang_labels("x", 3), "a")])
async def test_only_a_gang_without_a_marker_gives_up_on_them(labels, nodes):
    site, each = Operators(4), template(labels, gpu=1)
    site.create(job_set("x", replicated("short", 1, each), replicated("long", 2, each)))
    site.succeed("x-short-0-0")
    site.lose("x-long-0-0")
    controller = GangController(site.view, site.scheduler, NoPods(), None)
    seen = []
    for _ in range(4):
        await controller._look_back(site.view.now)
        site.run(30, every=30)
        seen.append(site.nodes_of("x"))
    assert seen == ["a", "a", nodes, nodes]

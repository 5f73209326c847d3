"""The reason that a gang's member is given is the present one, not that of its last try."""

from unittest import mock

import pytest
from aiohttp.test_utils import make_mocked_request
from prometheus_client import CollectorRegistry

from consumers.api.lists import PodItems
from consumers.api.queue import QueueReads
from consumers.api.why import Why
from consumers.explain.queue import QueueReport
from consumers.exporter.cluster import ClusterCollector
from consumers.exporter.fleet import Fleet
from consumers.state.refusals import Refusal
from consumers.watch.table import Table
from gpubus.render.queue import draw_queue
from pipeline.events import encode
from pipeline.routing import RoutingSettings
from tests.render.test_tables import drawn
from tests.scheduler.test_gangs import cluster
from tests.support.gangs import commit, gather, members
from tests.support.lists import list_pods

INCOMPLETE, ROOM = Refusal.GANG_INCOMPLETE, Refusal.GANG_ROOM


def said(refusal):
    return f"0/2 nodes are available: 2 {refusal}."


def turn_away(world, manifest):
    ((refusal,),) = gather(world, [manifest])
    condition = {"type": "PodScheduled", "status": "False", "message": said(refusal)}
    world.update(manifest["metadata"]["name"], status={"conditions": [condition]})
    return refusal


@pytest.fixture
def world():
    """With the first of two members, and room for one."""
    world, other = cluster(nodes=2), members("other", 3, gpu=1)
    gather(world, other)
    commit(world, other)
    assert turn_away(world, members("g", 2, gpu=1)[0]) == INCOMPLETE
    return world


def complete(world):
    assert turn_away(world, members("g", 2, gpu=1)[1]) == ROOM


def waiting(items):
    return [(each.reason, each.refusals) for each in items if each.state == "waiting"]


@pytest.mark.parametrize("new_leader", [False, True])
def test_a_gang_whose_last_member_has_come_no_longer_lacks_members(world, new_leader):
    complete(world)
    if new_leader:
        world.scheduler.queue.forget_attempts()
    ((_, item),) = QueueReport(world.view, world.scheduler, world.now).items()
    assert (item.state, item.reason) == ("waiting", said(ROOM) if new_leader else ROOM)


def test_the_list_of_pods_follows_members_that_come_and_go(world):
    complete(world)
    assert waiting(list_pods(world.view).items) == [(said(ROOM), {ROOM: 2})] * 2
    world.end("g0")
    assert waiting(list_pods(world.view).items) == [(said(INCOMPLETE), {INCOMPLETE: 2})]


async def test_so_does_a_watch(world):
    with world.view.followed() as changes:
        table = Table(PodItems(world.view), changes)
        for step, refusal in (
            (id, INCOMPLETE),
            (complete, ROOM),
            (lambda w: w.end("g1"), INCOMPLETE),
        ):
            step(world)
            await table.catch_up()
            assert table.items["uid-g0"].reason == said(refusal)


def test_the_metrics_count_it_so(world):
    complete(world)
    (registry := CollectorRegistry()).register(ClusterCollector(world.view, Fleet(world.view)))
    assert registry.get_sample_value("gpubus_pods_waiting", {"reason": "gang_room"}) == 2


async def test_why_does_not_quote_what_is_no_longer_so(world):
    async def quoted():
        manifest = world.manifests["g0"]
        stopping = manifest["metadata"] | {"deletionTimestamp": "2030-01-01T00:00:00Z"}
        client = mock.AsyncMock(**{"call.return_value": encode(manifest | {"metadata": stopping})})
        request = make_mocked_request("GET", "/v1/why?pod=default/g0")
        return (
            await Why(
                world.view, client, QueueReads(world.view, world.scheduler), RoutingSettings()
            ).answer(request)
        ).scheduler_says

    assert await quoted() == said(INCOMPLETE)
    complete(world)
    assert await quoted() is None


def test_the_members_that_have_come_do_not_pass_for_the_gangs_size(world):
    items = [item for _, item in QueueReport(world.view, world.scheduler, world.now).items()]
    row = drawn(draw_queue, items, None, 0)[1]
    assert row.startswith("default/g (gang) - ")

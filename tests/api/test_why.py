"""The answers that rest on the server's own promises."""

import json

from aiohttp.test_utils import make_mocked_request

from consumers.api.queue import QueueReads
from consumers.api.why import Why
from consumers.state.refusals import Refusal
from pipeline.routing import RoutingSettings
from tests.support.cluster import PODS
from tests.support.manifests import pod
from tests.support.world import World


async def asked(world, api):
    asking = Why(world.view, api, QueueReads(world.view, world.scheduler), RoutingSettings())
    return await asking.answer(make_mocked_request("GET", "/?pod=default/p"))


async def test_a_pod_that_preempts_is_held_and_is_being_bound(api):
    world = World()
    world.add_node("a", 100)
    world.schedule(pod("victim", mem=100, spec={"priority": -1}))
    manifest = pod(mem=100, spec={"schedulerName": "gpubus"})
    known = world.offer(json.loads(await api.call("POST", PODS, manifest)))

    world.placer.filter(known, ["a"], now=0)
    assert world.search() == {"victim"}
    assert (await asked(world, api)).summary.endswith("on a. It waits for default/victim to stop.")
    world.view.pod_gone("uid-victim")
    world.placer.filter(known, ["a"], now=0)
    assert (world.charged("a"), (await asked(world, api)).fits_on) == ([100], ["a"])
    world.placer.begin_bind(known, "a", now=0)
    assert (await asked(world, api)).state == "binding"


async def test_a_node_whose_kubelet_would_fail_the_pod_is_no_fit(api):
    world = World()
    world.add_node("a", 16384, host={"aliyun.com/gpu-mem": "16"})
    world.add_node("b", 1024, host={"aliyun.com/gpu-mem": "1e102"})
    await api.call("POST", PODS, pod(gpushare="4Gi", spec={"schedulerName": "gpubus"}))
    answer = await asked(world, api)
    assert (answer.state, answer.nodes[0].reason) == ("waiting", Refusal.UNITS)


async def test_a_pod_that_lacks_room_is_told_of_a_pool_that_was_given_up(api):
    world = World()
    world.view.growth.given_up = ["The pool big has been given up."]
    await api.call("POST", PODS, pod(gpu=1, spec={"schedulerName": "gpubus"}))
    assert (await asked(world, api)).notes == ["The pool big has been given up."]
    world.add_node("a", 100)
    assert (await asked(world, api)).notes == []

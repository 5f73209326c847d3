"""`make test-outages`: the longer blows to a node's agent, under real containerd."""

import asyncio
import signal

import pytest

from tests.kubelet.rig.images import RELEASED
from tests.runtime import burst
from tests.runtime.test_containers import has_just_its_booking, restart_container
from tests.support.servers import background

pytestmark = pytest.mark.timeout(600)


async def test_an_agent_that_is_frozen_for_a_minute_fails_no_pod(cluster):
    await cluster.create("first", mem=512)
    await has_just_its_booking(cluster, "first")
    burst.signal_the_agent(signal.SIGSTOP)
    try:
        await asyncio.gather(burst.create(cluster), asyncio.sleep(60))
        await burst.assert_all_are_admitted_and_wait(cluster)
    finally:
        burst.signal_the_agent(signal.SIGCONT)
    await burst.assert_each_has_just_its_card(cluster)


async def test_an_upgrade_and_a_roll_back_fail_no_pod_and_each_side_restarts_the_others(cluster):
    await cluster.apply(source=RELEASED)
    await cluster.create("old", mem=1024)
    assert "GPUBUS_TICKET" not in (await has_just_its_booking(cluster, "old"))["env"]

    async with background(cluster.apply()) as upgrade:
        await burst.create(cluster)
        await upgrade
    await burst.assert_each_has_just_its_card(cluster)
    await cluster.create("new", mem=1024)
    assert "GPUBUS_TICKET" in (await has_just_its_booking(cluster, "new"))["env"]
    await restart_container(cluster, "old")
    await has_just_its_booking(cluster, "old", start=1)

    await cluster.delete(*burst.CARDS)
    async with background(cluster.apply(source=RELEASED)) as roll_back:
        await burst.create(cluster)
        await roll_back
    await burst.assert_each_has_just_its_card(cluster)
    await cluster.create("older", mem=1024)
    assert "GPUBUS_TICKET" not in (await has_just_its_booking(cluster, "older"))["env"]
    await restart_container(cluster, "new")
    await has_just_its_booking(cluster, "new", start=1)

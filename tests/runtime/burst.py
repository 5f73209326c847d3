"""Thirty real pods at once, and blows to the agent that serves them."""

import contextlib

import psutil

from tests.runtime.rig.machine import CONTROL_NODES, UUIDS, node_of
from tests.support.cluster import PODS
from tests.support.servers import until

CARDS = {f"p{number}": UUIDS[number % len(UUIDS)] for number in range(30)}


def signal_the_agent(number):
    for process in psutil.process_iter():  # Only the sandbox's own are to be seen.
        with contextlib.suppress(psutil.Error):
            if "--mode=share" in process.cmdline():
                process.send_signal(number)


async def create(cluster):
    for name, card in CARDS.items():
        await cluster.create(name, card, mem=512)


async def assert_all_are_admitted_and_wait(cluster):
    async def admitted():
        pods = (await cluster.call("GET", PODS))["items"]
        statuses = [each["status"] for each in pods if each["metadata"]["name"] in CARDS]
        return all("startTime" in each for each in statuses) and statuses

    phases = [each["phase"] for each in await until(admitted, timeout=100, every=0.3)]
    assert phases == ["Pending"] * len(CARDS)


async def assert_each_has_just_its_card(cluster):
    for name, card in CARDS.items():
        told = await cluster.told(name)
        assert (told["nodes"], told["driver"]) == (sorted([*CONTROL_NODES, node_of(card)]), True)
        assert told["env"]["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] == f"{card}=512M"

"""`make bench-overuse` and `make bench-sharing`: they need root, and an idle card with 12 GiB."""

import asyncio
import contextlib
import os
import statistics
import subprocess
import time
from pathlib import Path

import pynvml

from agents.delivery.limits import LimitError
from agents.lookout import Lookout
from pipeline.assignment import Share
from tests.gpu.test_real_card import card as card
from tests.gpu.test_real_card import client, limited_cgroup, mps_daemon, mps_variables
from tests.gpu.test_real_card import reader as reader
from tests.support.servers import background

UID = "00000000-0000-4000-8000-000000000000"
SHARE_MIB = 2048


class OnePod:
    """Every process is in it, so this also works in a container."""

    sees_host = True

    def read(self, pid, name):
        return f"0::/kubepods/pod{UID}/main\n"


async def test_how_soon_an_overuser_is_seen(card):
    """From the end of its allocation to the agent's call for the second sample."""
    calls, delays = asyncio.Queue(), []

    async def bookings():
        return {UID: {card.uuid: SHARE_MIB}, "idle": {card.uuid: card.usable_mib - SHARE_MIB}}

    lookout = Lookout(
        pynvml, OnePod(), lambda: [card], bookings, lambda: calls.put_nowait(time.monotonic())
    )
    async with background(lookout.run()):
        for _ in range(20):
            async with client(card, 1, 2 * SHARE_MIB) as taken, asyncio.timeout(60):
                allocated = time.monotonic()
                assert taken == 1
                await calls.get()
                delays.append(await calls.get() - allocated)
            await asyncio.sleep(2)
            while not calls.empty():
                calls.get_nowait()
    print(f"\n{card.model}: median {statistics.median(delays):.2f} s, most {max(delays):.2f} s")


async def products_a_second(card, wrappers, **env):
    """Of one job for each wrapper, together."""
    program = os.environ.get("TORCH_PYTHON", "python3"), Path(__file__).with_name("small_job.py")
    env = os.environ | {"CUDA_VISIBLE_DEVICES": card.uuid} | env
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    jobs = [
        await asyncio.create_subprocess_exec(*each, *program, "4", env=env, **pipes)
        for each in wrappers
    ]
    async with asyncio.timeout(180):
        for job in jobs:
            assert await job.stdout.readline(), "set TORCH_PYTHON to a Python that has PyTorch"
        results = await asyncio.gather(*(job.communicate(b"\n") for job in jobs))
    return sum(float(output) for output, _ in results)


async def test_four_small_jobs_against_time_slicing(card):
    bare = [()] * 4
    rates = {"time slicing": await products_a_second(card, bare)}
    with contextlib.ExitStack() as stack:
        try:
            limited = [stack.enter_context(limited_cgroup(card, SHARE_MIB)) for _ in bare]
            rates["the driver's limit"] = await products_a_second(card, limited)
        except LimitError as error:
            limited = bare
            print(f"\nWithout the driver's limit: {error}")
        async with mps_daemon() as mps:
            for cores in (0, 25):
                env = mps_variables(mps, Share(card.uuid, card.index, SHARE_MIB, cores))
                rates[f"MPS, gpucores {cores}"] = await products_a_second(card, limited, **env)
    for name, rate in rates.items():
        print(f"{card.model}, {name}: {rate:.0f} a second, {rate / rates['time slicing']:.2f}x")

import asyncio
from operator import itemgetter
from types import SimpleNamespace

import pytest

from pipeline import slices


@pytest.mark.parametrize(
    ("cost_s", "turns"), [(0, [0] * 6), (0.0006, [0, 0, 1, 1, 2, 2]), (1, [0, 1, 2, 3, 4, 5])]
)
async def test_the_loop_turns_once_a_slice_is_used_up(monkeypatch, cost_s, turns):
    clock = SimpleNamespace(now=0.0, turns=0)
    monkeypatch.setattr(slices, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    async def count_turns():
        while True:
            clock.turns += 1
            await asyncio.sleep(0)

    counting, seen = asyncio.create_task(count_turns()), []
    async for item in slices.sliced(range(6)):
        seen.append((item, clock.turns))
        clock.now += cost_s
    counting.cancel()
    assert seen == list(enumerate(turns))


async def test_sorting_in_slices_is_sorting():
    numbers = [(number * 7919 % 100, number) for number in range(3500)]
    key = itemgetter(0)
    assert [each async for each in slices.sliced_in_order(numbers, key)] == sorted(numbers, key=key)


async def test_many_jobs_take_one_slice_a_turn_between_them():
    done = []

    async def job():
        for _ in range(3):
            await slices.pause()
            done.append(None)

    jobs = asyncio.gather(*(job() for _ in range(10)))
    while not jobs.done():
        before = len(done)
        await asyncio.sleep(0)
        assert len(done) - before <= 1
    assert len(done) == 30


@pytest.mark.parametrize(("wait_s", "items"), [(0, 1), (0.016, 4), (60, 7)])
async def test_slices_grow_on_a_busy_loop_but_only_so_far(monkeypatch, wait_s, items):
    clock = SimpleNamespace(now=0.0, slices=[0])

    async def pause():
        clock.now += wait_s
        clock.slices.append(0)

    monkeypatch.setattr(slices, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(slices, "pause", pause)
    async for _ in slices.sliced(range(20)):
        clock.now += 0.0015
        clock.slices[-1] += 1
    assert clock.slices[1] == items

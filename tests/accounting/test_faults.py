"""Servers that hear late, or not at all, what the API server has done."""

import asyncio

import pytest

from benchmarks.chaos.bill import Stored
from consumers.accounting.reading import Reading
from gpubus.sim import lifecycle
from pipeline.accounts import KEY, AccountRecord, HeldGpu, Tenure, Watched
from pipeline.events import encode
from pipeline.kube.client import ApiError
from pipeline.topics import Topic
from tests.support.bus import replay
from tests.support.manifests import decoded
from tests.support.servers import background, until

HOUR = 3600


@pytest.mark.parametrize("kubelet_off_s", [-8 * HOUR, 30, 8 * HOUR])
async def test_a_bind_that_is_seen_late_counts_from_the_bind(rig, leader, kubelet_off_s):
    rig.servers.clear()
    rig.now += 100.5
    rig.bind("red/a", gpu=1, kubelet_off_s=kubelet_off_s)
    rig.now += 360
    leader.see(rig.running["a"])
    rig.now += 1
    assert await rig.hours(0, 460.5, server=leader) == {"red": 0.1}


def test_the_simulated_kubelet_keeps_the_time_of_the_bind(rig):
    rig.bind("red/a", gpu=1)
    running = rig.running["a"] | {"status": lifecycle.status(decoded(rig.running["a"]), "Running")}
    assert decoded(running).scheduled_at == rig.stamp()


@pytest.mark.parametrize("with_standby", [False, True])
async def test_a_pod_within_a_break_is_counted_or_its_span_is_named(rig, leader, with_standby):
    standby = await rig.boot()
    rig.bind("blue/stays", mem=8000)
    rig.now += 100
    await leader.round()
    rig.cut_off(leader)
    rig.bind("red/unseen", mem=8000)
    rig.now += 720
    await leader.round()
    assert await rig.unknown(server=leader) == [(100, 820, "not-watched")]
    rig.end("unseen")
    rig.relist(leader)
    rig.now += 80
    await leader.round()
    if with_standby:
        await standby.keeper.stop()
    rig.now += 0.001
    assert await rig.hours() == {"blue": 0.125} | ({"red": 0.1} if with_standby else {})
    assert await rig.unknown() == ([] if with_standby else [(100, 820, "not-watched")])


async def test_the_earliest_sight_of_an_end_counts(rig, leader):
    standby = await rig.boot()
    rig.bind("red/a", gpu=1)
    rig.servers.remove(leader)  # It is frozen.
    rig.now += 360
    rig.end("a")
    rig.now += 36
    leader.world.end("a")
    rig.now += 1
    await leader.keeper.write(closing=True)
    assert await rig.hours() == {"red": 0.11}
    await standby.keeper.stop()
    assert await rig.hours() == {"red": 0.1}
    assert await rig.hours(370, 390) == {}


async def test_a_standby_stores_what_a_restarted_leader_has_lost(rig, leader):
    standby = await rig.boot()
    rig.bind("red/a", gpu=1)
    rig.now += 36
    rig.end("a")
    await (await rig.boot()).lead()
    rig.now += 0.001
    assert (await rig.hours(), await rig.unknown()) == ({}, [(0, 36, "not-watched")])
    async with background(standby.keeper.run()):
        assert await until(rig.hours) == {"red": 0.01}
    assert await rig.unknown() == []


async def test_a_standby_that_is_stopped_stores_what_it_has(rig, leader):
    standby = await rig.boot()
    async with background(standby.keeper.run()):
        await asyncio.sleep(0)
        rig.bind("red/a", gpu=1)
        rig.now += 36
        rig.end("a")
    assert await rig.hours() == {"red": 0.01}


async def test_a_standby_writes_nothing_beside_a_leader_that_works(rig, leader):
    standby = await rig.boot()
    for step in range(200):
        rig.now += 1
        if step in (5, 20):
            rig.bind("red/a", gpu=1) if step == 5 else rig.end("a")
        before = len(rig.bus.accounts)
        await standby.round()
        assert len(rig.bus.accounts) == before
        await leader.round()


@pytest.mark.parametrize("phase", ["Succeeded", "Failed"])
@pytest.mark.parametrize("kubelet_off_s", [0, -8 * HOUR, 8 * HOUR])
@pytest.mark.parametrize("down", ["the watch", "every server"])
async def test_pods_that_came_and_went_unseen_are_billed_from_the_list(
    rig, leader, down, kubelet_off_s, phase
):
    rig.now += 0.5
    rig.bind("blue/seen", mem=8000, kubelet_off_s=kubelet_off_s)
    await leader.round()
    rig.cut_off(leader)
    rig.bind("red/unseen", mem=4000, kubelet_off_s=kubelet_off_s)
    rig.now += HOUR
    for name in ("seen", "unseen"):
        rig.finish(name, phase, kubelet_off_s=kubelet_off_s)
    rig.now += 5 * HOUR
    if down == "the watch":
        rig.relist(leader)
        await leader.round()
        assert await rig.hours() == {"blue": 0.5, "red": 0.25}
    for _ in range(4):  # They stay listed for days.
        await (await rig.boot()).lead()
        rig.now += 1
        assert await rig.hours() == {"blue": 0.5, "red": 0.25}
        rig.now += 100 * HOUR


async def test_a_crash_before_the_finished_pods_are_listed_loses_none(rig, leader):
    async def refuse():
        raise ApiError("no answer from the API server")
        yield

    rig.servers.clear()
    rig.now += 0.5
    rig.bind("red/a", gpu=1)
    rig.now += HOUR
    rig.finish("a")
    rig.now += HOUR
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(leader), "finished", lambda _: refuse())
        await (await rig.boot()).keeper.stop()
    await (await rig.boot()).lead()
    assert await rig.hours() == {"red": 1}


async def test_a_past_span_gains_what_a_standby_stores_hours_later(rig, leader):
    standby = await rig.boot()
    rig.bind("red/a", gpu=1)
    rig.now += HOUR
    rig.end("a")
    again = await rig.boot()
    for _ in range(4):
        rig.now += HOUR
        await again.lead()
    await standby.round()
    assert await rig.hours(0, HOUR) == {"red": 1}


async def test_a_status_that_is_written_again_later_moves_no_end(rig, leader):
    rig.now += 0.5
    rig.bind("red/a", gpu=1)
    rig.now += HOUR
    rig.finish("a")
    await leader.round()
    rig.now += 50 * HOUR
    await leader.round()
    rig.finished["a"]["metadata"]["managedFields"][0]["time"] = rig.stamp()
    await (await rig.boot()).lead()
    assert (await rig.hours(), await rig.hours(40 * HOUR)) == ({"red": 1}, {})


async def test_more_finished_pods_than_the_books_hold_are_all_billed(rig, leader, monkeypatch):
    monkeypatch.setattr("consumers.accounting.journal.ENDS_KEPT", 4)
    rig.servers.clear()
    rig.now += 0.5
    for number in range(10):
        rig.bind(f"red/p{number}", gpu=1)
        rig.now += HOUR
        rig.finish(f"p{number}")
    await (await rig.boot()).lead()
    assert await rig.hours() == {"red": 10}


async def test_a_pod_that_was_deleted_in_a_break_is_not_billed_for_the_break(rig, leader):
    rig.bind("red/a", gpu=1)
    rig.now += HOUR
    rig.cut_off(leader)
    rig.end("a")
    rig.now += HOUR
    rig.relist(leader)
    await leader.round()
    assert await rig.hours() == {"red": 1}
    assert await rig.unknown() == [(HOUR, 2 * HOUR, "not-watched")]


async def test_a_short_pod_keeps_its_size_if_the_bus_is_reset(rig, leader):
    rig.bind("red/a", mem=4000)
    leader.world.tick(reset=True)
    rig.now += HOUR
    rig.end("a")
    assert await rig.hours(server=leader) == {"red": 0.25}


async def ends_on_unknown_cards(rig, leader):
    leader.world.tick(reset=True)
    rig.bind("red/a", mem=4000)
    rig.now += HOUR
    rig.end("a")
    rig.now += 1


@pytest.mark.parametrize("stored_unsized", [False, True])
@pytest.mark.parametrize(("since", "hours"), [(0, 0.25), (HOUR / 2, 0.125)])
async def test_an_end_gets_its_size_when_the_cards_are_known(
    rig, leader, stored_unsized, since, hours
):
    await leader.round()
    await ends_on_unknown_cards(rig, leader)
    if stored_unsized:
        await leader.round()
        assert (await rig.report()).unsized_pod_hours == 1
    rig.now += 20
    leader.world.tick(*leader.world.agents["a"].everything())
    await leader.round()
    assert not leader.books.has_news
    for record in await replay(rig.bus, Topic.ACCOUNTS):  # Duplicates change nothing.
        await rig.bus.publish(Topic.ACCOUNTS, KEY, record.value)
    assert await rig.hours(since, by=("model",)) == {"T4": hours}
    assert (await rig.report(since)).unsized_pod_hours == 0


async def test_a_standby_adds_the_size_that_the_leader_lacked(rig, leader):
    standby = await rig.boot()
    await ends_on_unknown_cards(rig, leader)
    await leader.keeper.write(closing=True)
    await standby.keeper.stop()
    assert await rig.hours() == {"red": 0.25}
    assert (await rig.report()).unsized_pod_hours == 0


async def test_a_server_that_was_cut_off_for_hours_doubles_nothing(rig, leader):
    standby = await rig.boot()
    rig.bind("red/a", gpu=1)
    rig.now += 60
    rig.cut_off(standby)
    rig.now = HOUR
    rig.end("a")
    for _ in range(4):
        rig.now += HOUR
        await leader.keeper.write(closing=True)
    rig.now += 1
    assert await rig.hours(server=standby) == {"red": 1}
    rig.relist(standby)
    await standby.round()
    await standby.keeper.stop()
    assert await rig.hours() == {"red": 1}


async def test_the_campaign_reads_the_topic_alone(rig, leader):
    rig.now += 20
    rig.bind("red/a", gpu=1)
    again = await rig.boot()
    rig.now += 36
    await again.lead()
    rig.now += 5
    await (stored := Stored()).read(rig.bus, rig.clock())
    assert (stored.until, stored.unwatched_s) == (rig.clock() - 5, 20)
    assert stored.hours == {"red": 0.01}


def held(*records):
    total = []
    reading = Reading(0, 9 * HOUR, lambda _, held_s, *rest: total.append(held_s))
    for tenures, watched in records:
        list(reading.fold(encode(AccountRecord(tenures=tenures, watched=watched))) or ())
    list(reading.finish())
    return sum(total), list(reading.watched.holes(0, reading.watched.parts[-1].until))


def tenure(start, until, ended=False):
    gpus = (HeldGpu("T4", 1),)
    return Tenure(uid="u", pod="n/p", node="a", start=start, until=until, ended=ended, gpus=gpus)


def test_a_pod_that_a_closing_lacks_does_not_run_on():
    first = (tenure(10, 100),), Watched(0, 100)
    assert held(first, ((), Watched(90, 200, True)), ((), Watched(200, HOUR))) == (90, [])
    assert held(first, ((), Watched(90, 200, True)), ((), Watched(300, HOUR, True)))[0] == 90


def test_what_nobody_watched_may_be_added_however_late():
    closings = [((), Watched(2 * HOUR, hour * HOUR, True)) for hour in range(3, 14)]
    late = (tenure(10, 100, True),), Watched(0, 3 * HOUR)
    assert held(*closings[:5], late, *closings[5:], late) == (90, [])

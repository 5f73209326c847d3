"""Servers that hear late, or not at all, what the API server has done."""

import copy
import random
from collections import Counter
from datetime import UTC, datetime

import pytest

from benchmarks.chaos._bill import Stored
from consumers.accounting.reading import Reading
from gpubus.sim import lifecycle
from pipeline.accounts import KEY, AccountRecord, HeldGpu, Tenure, Watched
from pipeline.events import encode
from pipeline.topics import Topic
from tests.support.bus import replay
from tests.support.manifests import decoded
from tests.support.servers import background, until

HOUR = 3600


def stamp(at):
    return datetime.fromtimestamp(int(at), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def bind(rig, key, *, kubelet_off_s=0, **asked):
    """As `rig.run`, with the API server's stamp, for the servers that are listening."""
    servers, rig.servers = rig.servers, []
    rig.run(key, **asked)
    manifest = rig.running[key.partition("/")[2]]
    scheduled = {"type": "PodScheduled", "status": "True", "lastTransitionTime": stamp(rig.clock())}
    manifest["status"] = {"startTime": stamp(rig.clock() + kubelet_off_s), "conditions": [scheduled]}  # fmt: skip
    rig.servers = servers
    for server in servers:
        server.see(manifest)


def cut_off(rig, server):
    rig.servers.remove(server)
    server.world.view.pod_breaks.broke(rig.clock())


def relist(rig, server):
    for manifest in rig.running.values():
        server.see(manifest)
    server.world.view.pods_listed({f"uid-{name}" for name in rig.running}, rig.now + 1)
    server.world.view.pod_breaks.mended(rig.clock(), listed=True)
    rig.servers.append(server)


@pytest.fixture
async def leader(rig):
    server = await rig.boot()
    await server.lead()
    return server


@pytest.mark.parametrize("kubelet_off_s", [-8 * HOUR, 30, 8 * HOUR])
async def test_a_bind_that_is_seen_late_counts_from_the_bind(rig, leader, kubelet_off_s):
    rig.servers.clear()
    rig.now += 100.5
    bind(rig, "red/a", gpu=1, kubelet_off_s=kubelet_off_s)
    rig.now += 360
    leader.see(rig.running["a"])
    rig.now += 1
    assert await rig.hours(0, 460.5, server=leader) == {"red": 0.1}


def test_the_simulated_kubelet_keeps_the_time_of_the_bind(rig):
    bind(rig, "red/a", gpu=1)
    running = rig.running["a"] | {"status": lifecycle.status(decoded(rig.running["a"]), "Running")}
    assert decoded(running).scheduled_at == stamp(rig.clock())


@pytest.mark.parametrize("with_standby", [False, True])
async def test_a_pod_within_a_break_is_counted_or_its_span_is_named(rig, leader, with_standby):
    standby = await rig.boot()
    bind(rig, "blue/stays", mem=8000)
    rig.now += 100
    last = await leader.keeper.write(closing=False)
    cut_off(rig, leader)
    bind(rig, "red/unseen", mem=8000)
    rig.now += 720
    last = await leader.keeper._write_if_due(last)
    assert await rig.unknown(server=leader) == [(100, 820, "not-watched")]
    rig.end("unseen")
    relist(rig, leader)
    rig.now += 80
    await leader.keeper._write_if_due(last)
    if with_standby:
        await standby.keeper._fill_in()
    rig.now += 0.001
    assert await rig.hours() == {"blue": 0.125} | ({"red": 0.1} if with_standby else {})
    assert await rig.unknown() == ([] if with_standby else [(100, 820, "not-watched")])


async def test_the_earliest_sight_of_an_end_counts(rig, leader):
    standby = await rig.boot()
    bind(rig, "red/a", gpu=1)
    rig.servers.remove(leader)  # It is frozen.
    rig.now += 360
    rig.end("a")
    rig.now += 36
    leader.world.end("a")
    rig.now += 1
    await leader.keeper.write(closing=True)
    assert await rig.hours() == {"red": 0.11}
    await standby.keeper._fill_in()
    assert await rig.hours() == {"red": 0.1}
    assert await rig.hours(370, 390) == {}


async def test_a_standby_stores_what_a_restarted_leader_has_lost(rig, leader, monkeypatch):
    standby = await rig.boot()
    bind(rig, "red/a", gpu=1)
    rig.now += 36
    rig.end("a")
    await (await rig.boot()).lead()
    rig.now += 0.001
    assert (await rig.hours(), await rig.unknown()) == ({}, [(0, 36, "not-watched")])
    monkeypatch.setattr("consumers.accounting.keeper._STANDBY_S", 0.01)
    async with background(standby.keeper.run()):
        assert await until(rig.hours) == {"red": 0.01}
    assert await rig.unknown() == []


async def test_a_standby_repeats_nothing_and_waits_for_the_leaders_backlog(rig, leader):
    standby = await rig.boot()
    bind(rig, "red/a", gpu=1)
    rig.now += HOUR
    rig.end("a")
    bind(rig, "red/b", gpu=1)
    rig.now += 2 * HOUR
    await standby.keeper._fill_in()
    assert len(await replay(rig.bus, Topic.ACCOUNTS)) == 1
    await leader.keeper.write(closing=True)
    await standby.keeper._fill_in()
    assert b'"tenures":[]' in (await replay(rig.bus, Topic.ACCOUNTS))[2].value


async def test_a_short_pod_keeps_its_size_if_the_bus_is_reset(rig, leader):
    bind(rig, "red/a", mem=4000)
    leader.world.tick(reset=True)
    rig.now += HOUR
    rig.end("a")
    assert await rig.hours(server=leader) == {"red": 0.25}


async def ends_on_unknown_cards(rig, leader):
    leader.world.tick(reset=True)
    bind(rig, "red/a", mem=4000)
    rig.now += HOUR
    rig.end("a")
    rig.now += 1


@pytest.mark.parametrize("stored_unsized", [False, True])
@pytest.mark.parametrize(("since", "hours"), [(0, 0.25), (HOUR / 2, 0.125)])
async def test_an_end_gets_its_size_when_the_cards_are_known(
    rig, leader, stored_unsized, since, hours
):
    last = await leader.keeper.write(closing=False)
    await ends_on_unknown_cards(rig, leader)
    if stored_unsized:
        last = await leader.keeper._write_if_due(last)
        assert (await rig.report()).unsized_pod_hours == 1
    rig.now += 20
    leader.world.tick(*leader.world.agents["a"].everything())
    await leader.keeper._write_if_due(last)
    assert not leader.books.has_news
    for record in await replay(rig.bus, Topic.ACCOUNTS):  # Duplicates change nothing.
        await rig.bus.publish(Topic.ACCOUNTS, KEY, record.value)
    assert await rig.hours(since, by=("model",)) == {"T4": hours}
    assert (await rig.report(since)).unsized_pod_hours == 0


async def test_a_standby_adds_the_size_that_the_leader_lacked(rig, leader):
    standby = await rig.boot()
    await ends_on_unknown_cards(rig, leader)
    await leader.keeper.write(closing=True)
    await standby.keeper._fill_in()
    assert await rig.hours() == {"red": 0.25}
    assert (await rig.report()).unsized_pod_hours == 0


async def test_a_server_that_was_cut_off_for_hours_doubles_nothing(rig, leader):
    standby = await rig.boot()
    bind(rig, "red/a", gpu=1)
    rig.now += 60
    cut_off(rig, standby)
    rig.now = HOUR
    rig.end("a")
    for _ in range(4):
        rig.now += HOUR
        await leader.keeper.write(closing=True)
    rig.now += 1
    assert await rig.hours(server=standby) == {"red": 1}
    relist(rig, standby)
    await standby.keeper._fill_in()
    assert await rig.hours() == {"red": 1}


async def test_the_campaign_reads_the_topic_alone(rig, leader):
    rig.now += 20
    bind(rig, "red/a", gpu=1)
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


def test_what_comes_too_late_to_be_counted_stays_unknown():
    late = (tenure(10, 100, True),), Watched(0, 3 * HOUR)
    assert held(((), Watched(2 * HOUR, 3 * HOUR)), late) == (0, [(0, 2 * HOUR)])


class Run:
    """Two servers. Each keeps its own rhythm, and at most one at a time misses events."""

    def __init__(self, rig, leader, standby, rng):
        self.rig, self.leader, self.standby, self.rng = rig, leader, standby, rng
        self.spans, self.last, self.bus_out = {}, None, False
        self.away = self.missed = None
        self.filled_at = 0
        self.owed = False
        """One server alone knows of some span, and has yet to store it."""

    def begin(self):
        if len(self.rig.running) < 8:
            name = f"p{len(self.spans)}"
            self.spans[name] = [team := f"t{len(self.spans) % 3}", self.rig.now, 1e9]
            off_s = self.rng.choice([0, -HOUR, HOUR])
            bind(self.rig, f"{team}/{name}", mem=2000, kubelet_off_s=off_s)
            if self.missed is not None:
                self.missed.append(copy.deepcopy(self.rig.running[name]))

    def end(self):
        if self.rig.running:
            self.rig.end(name := self.rng.choice(sorted(self.rig.running)))
            self.spans[name][2] = self.rig.now
            if self.missed is not None:
                self.missed.append(name)

    def outage(self):
        self.bus_out = not self.bus_out

    def reset(self):
        for server in (self.leader, self.standby):
            server.world.tick(*server.world.agents["a"].everything(), reset=True)

    def lose_watch(self):
        if not (self.away or self.owed):
            self.away, self.missed = self.rng.choice([self.leader, self.standby]), []
            cut_off(self.rig, self.away)

    def mend(self):
        if not self.away:
            return
        if self.rng.random() < 0.5:
            relist(self.rig, self.away)
        else:
            for event in self.missed:
                (self.away.world.end if isinstance(event, str) else self.away.see)(event)
            self.away.world.view.pod_breaks.mended(self.rig.clock(), listed=False)
            self.rig.servers.append(self.away)
        self.away, self.missed, self.owed = None, None, True

    async def duplicate(self):
        old = self.rng.choice(await replay(self.rig.bus, Topic.ACCOUNTS))
        await self.rig.bus.publish(Topic.ACCOUNTS, KEY, old.value)

    async def crash(self):
        """It comes back as the leader or as the standby."""
        if not (self.away or self.owed or self.bus_out):
            self.rig.servers.remove(self.leader)
            pair = [self.standby, await self.rig.boot()]
            self.rng.shuffle(pair)
            (self.leader, self.standby), self.last, self.owed = pair, None, True
            await self.leader.keeper.drop_what_is_stored()
            self.leader.books.writing = True

    async def write(self):
        if not self.bus_out:
            self.last = await self.leader.keeper._write_if_due(self.last)

    async def fill_in(self):
        if not (self.bus_out or self.away):
            await self.write()
            await self.standby.keeper._fill_in()
            self.owed, self.filled_at = False, self.rig.now

    async def recover(self):
        self.mend()
        self.bus_out = False
        await self.fill_in()


@pytest.mark.parametrize("seed", range(4))
async def test_every_fault_together_changes_no_second(rig, leader, seed):
    rng = random.Random(seed)
    run = Run(rig, leader, await rig.boot(), rng)
    odds = {run.begin: 6, run.end: 5, run.write: 4, run.fill_in: 4, run.mend: 3, run.crash: 2}
    odds |= {run.lose_watch: 2, run.outage: 1, run.duplicate: 1, run.reset: 1}
    rig.now += 0.5  # The middle of a second, which is what a stamp is taken to mean.
    for step in rng.choices(list(odds), list(odds.values()), k=400):
        rig.now += rng.choice([1, 5, 20, 90])
        if work := step():
            await work
        if rig.now - run.filled_at > HOUR / 2:  # What a standby adds after an hour is not read.
            await run.recover()
    rig.now += 60
    await run.recover()
    for since, end in [(1, rig.now - 1), *(sorted(rng.sample(range(int(rig.now)), 2)) for _ in "12")]:  # fmt: skip
        want = Counter()
        for team, start, stop in run.spans.values():
            want[team] += max(0, min(stop, end) - max(start, since)) / 8 / HOUR
        found = await rig.report(since, end)
        hours = {item["namespace"]: item["gpu_hours"] for item in found.items}
        assert hours == pytest.approx(+want, abs=2e-5)
        assert (found.unknown, found.unsized_pod_hours) == ([], 0)

"""No hour is lost or doubled, and what is not known is named."""

import random
from collections import Counter
from pathlib import Path

import pytest

from consumers.accounting.books import Books
from consumers.accounting.reading import Reading
from consumers.explain.sight import Sight
from consumers.state.holdings import held_gpus
from gpubus.inputs.mig_tables import H100
from pipeline.accounts import KEY, AccountRecord, HeldGpu, Owner, Tenure, Watched
from pipeline.errors import UsageError
from pipeline.events import encode
from pipeline.topics import Topic
from tests.support.bus import replay
from tests.support.manifests import pod
from tests.support.use import card_usage, run_pod
from tests.support.world import World, card

HOUR = 3600
MIG_CARD = card(81559, "H100", reserved_mib=480, mig=True, mig_profiles=H100)
FIXTURES = Path(__file__).parents[1] / "fixtures" / "v1"


async def hours_pass(rig, leader, count):
    for _ in range(count):
        rig.now += HOUR
        await leader.keeper.write(closing=True)


async def test_hours_by_each_key_and_for_any_span(rig, leader):
    rig.run("red/a", mem=4000, labels={"team": "x", "other": "y"})
    rig.run("red/b", "H100", gpu=1)
    rig.run("blue/c", mem=8000, cores=10, labels={"team": "x"})
    await hours_pass(rig, leader, 2)
    rig.end("b")
    await hours_pass(rig, leader, 2)
    assert await rig.hours() == {"blue": 2, "red": 3}
    assert await rig.hours(by=("model", "namespace")) == {"H100|red": 2, "T4|blue": 2, "T4|red": 1}
    assert await rig.hours(by=("label:team",)) == {"None": 2, "x": 3}
    assert await rig.hours(by=("pod",), sight=Sight(frozenset(["red"]))) == {"red/a": 1, "red/b": 2}
    assert await rig.hours(1.5 * HOUR, 2.5 * HOUR) == {"blue": 0.5, "red": 0.75}
    assert await rig.unknown() == []
    assert await rig.unknown(-HOUR, HOUR) == [(-HOUR, 0, "no-records")]
    assert await rig.unknown(by=("label:other",)) == [(0, 4 * HOUR, "label:other")]


async def test_a_server_answers_up_to_the_moment_and_the_bus_to_its_last_record(rig, leader):
    rig.run("red/a", gpu=1)
    rig.now += 900
    await leader.keeper.write(closing=False)
    rig.now += 900
    await leader.keeper.write(closing=False)
    rig.now += 900
    assert (await rig.hours(), await rig.unknown()) == ({"red": 0.5}, [(1800, 2700, "not-watched")])
    assert (await rig.hours(server=leader), await rig.unknown(server=leader)) == ({"red": 0.75}, [])


async def test_use_goes_to_the_hour_in_which_it_was_measured(rig, leader):
    rig.run("red/a", gpu=1)
    rig.run("blue/b", "H100", gpu=1)
    blind = card_usage(None, "a-1")
    await rig.sample(card_usage(50, a=(900, 50)), blind, times=360)
    await leader.keeper.write(closing=True)
    await rig.sample(card_usage(10, a=(900, 10)), blind, times=360)
    await leader.keeper.write(closing=True)
    assert await rig.hours(HOUR, key="used_gpu_hours") == {"blue": None, "red": 0.1}
    assert await rig.hours(0, HOUR, key="used_gpu_hours") == {"blue": None, "red": 0.4986}
    assert await rig.hours(HOUR, key="measured_gpu_hours") == {"blue": 0, "red": 1}


async def test_a_restart_keeps_use_over_time_and_names_what_it_missed(rig, leader):
    rig.run("red/stays", mem=8000)
    rig.run("blue/goes", mem=8000)
    await rig.sample(card_usage(50, stays=(7000, 50)), times=180)
    await rig.sample(card_usage(0, stays=(100, None)), times=360)
    await leader.keeper.write(closing=True)
    await rig.sample(card_usage(0, stays=(100, None)), times=180)
    await leader.keeper.write(closing=False)
    rig.servers.clear()
    rig.end("goes")
    await rig.sample(card_usage(0, stays=(100, None)), times=36)
    again = await rig.boot()
    await again.lead()
    await rig.sample(card_usage(0, stays=(100, None)), times=36)
    view = again.world.view
    assert (view.use.idle_for("uid-stays", rig.now), view.use.of("uid-stays").peak_mib) == (
        6120,
        7000,
    )
    assert await rig.hours(server=again) == {"blue": 1, "red": 1.1}
    assert (await rig.hours(server=again, key="used_gpu_hours"))["red"] == 0.2486
    assert await rig.unknown(server=again) == [(7200, 7560, "not-watched")]


async def test_an_outage_longer_than_the_books_is_named(rig, leader, monkeypatch):
    monkeypatch.setattr("consumers.accounting.journal.ENDS_KEPT", 2)
    for name in "abc":
        rig.run(f"red/{name}", gpu=1)
        rig.now += HOUR
        rig.end(name)
    await leader.round()
    assert (await rig.hours(), await rig.unknown()) == ({"red": 2}, [(0, HOUR, "not-watched")])


async def test_an_end_that_is_stored_behind_a_reader_is_counted(rig, leader, monkeypatch):
    rig.run("red/a", gpu=1)
    rig.now += HOUR
    rig.end("a")
    rig.now += 5
    follow = rig.bus.follow

    async def then_write(*topics, **options):
        batch = await anext(follow(*topics, **options))
        await leader.keeper.write(closing=False)
        yield batch

    monkeypatch.setattr(rig.bus, "follow", then_write)
    found = await rig.report(server=leader)
    assert ([item["gpu_hours"] for item in found.items], found.unknown) == ([1], [])


@pytest.mark.parametrize("seed", range(4))
async def test_duplicates_failovers_relists_and_outages_change_no_hour(rig, leader, seed):
    rng, standby, spans = random.Random(seed), await rig.boot(), {}
    closed = booted = 0
    for step in range(250):
        rig.now += rng.choice([1, 20, 300, 900])
        match rng.choices(["run", "end", "write", "again", "swap", "relist"], [5, 4, 4, 2, 1, 1])[
            0
        ]:
            case "run" if len(rig.running) < 8:
                rig.run(f"t{step % 3}/p{step}", mem=2000)
                spans[f"p{step}"] = [f"t{step % 3}", rig.now, 1e9]
            case "end" if rig.running:
                rig.end(name := rng.choice(sorted(rig.running)))
                spans[name][2] = rig.now
            case "write":  # Between two of these, the bus is out.
                await leader.keeper.write(closing=closed != rig.now // HOUR)
                closed = rig.now // HOUR
            case "again":
                old = rng.choice(await replay(rig.bus, Topic.ACCOUNTS))
                await rig.bus.publish(Topic.ACCOUNTS, KEY, old.value)
            case "swap" if rig.now > booted:
                rig.servers.remove(leader)
                leader = standby
                await leader.lead()
                standby, booted = await rig.boot(), rig.now
            case "relist":
                for manifest in rig.running.values():
                    leader.see(manifest)
    rig.now += 1
    for since, until in [
        (0, rig.now),
        *(sorted(rng.sample(range(int(rig.now)), 2)) for _ in "123"),
    ]:
        want = Counter()
        for team, start, end in spans.values():
            want[team] += max(0, min(end, until) - max(start, since)) / 8 / HOUR
        for server in (leader, standby) if until < booted else (leader,):
            assert await rig.hours(since, until, server=server) == pytest.approx(+want, abs=1e-4)
            assert await rig.unknown(since, until, server=server) == []


def test_a_reading_forgets_pods_that_ended_long_ago():
    total = []
    reading = Reading(0, 1e9, lambda _, held_s, *rest: total.append(held_s))
    for hour in range(1, 50):
        end = hour * HOUR
        tenure = Tenure(uid=str(hour), pod="n/p", node="a", start=end - 9, until=end, ended=True)
        list(reading.fold(encode(AccountRecord(tenures=(tenure,), watched=Watched(0, end, True)))))
    assert (sum(total), len(reading._ended), len(reading._runs)) == (49 * 9, 2, 0)


async def test_garbage_and_unknown_sizes_are_counted_apart(rig, leader):
    await rig.bus.publish(Topic.ACCOUNTS, KEY, b'{"tenures": 7}')
    leader.world.tick(reset=True)
    rig.run("red/a", gpu=1)
    await hours_pass(rig, leader, 1)
    found = await rig.report()
    assert (found.items, found.unsized_pod_hours, found.malformed) == ([], 1, 1)


async def test_a_pod_keeps_its_size_when_its_node_has_gone(rig, leader):
    rig.run("red/a", mem=4000)
    await hours_pass(rig, leader, 1)
    leader.world.tick(reset=True)
    rig.now += HOUR
    rig.end("a")
    assert await rig.hours(by=("model",), server=leader) == {"T4": 0.5}


@pytest.mark.parametrize("seed", range(3))
def test_the_pods_of_a_card_never_cost_more_than_the_card(seed):
    rng, world, billed = random.Random(seed), World(), Counter()
    world.add_node("a", 15000, 23028, 81079)
    world.add_node("m", MIG_CARD)
    for number in range(120):
        if rng.random() < 0.3 and (running := [each.pod for each in world.view.ledger]):
            world.end(rng.choice(running).removeprefix("default/"))
        manifest = pod(f"p{number}", **any_limits(rng))
        for kind in rng.choices(["containers", "initContainers"], k=rng.choice([0, 0, 1, 2])):
            extra = pod(**any_limits(rng))["spec"]["containers"][0]
            others = manifest["spec"].setdefault(kind, [])
            others.append(extra | {"name": f"{kind.lower()}-{len(others)}"})
        if isinstance(world.schedule(manifest), set):
            world.end(f"p{number}")
        billed.clear()
        for charge in world.view.ledger:
            for gpu in held_gpus(world.view, charge):
                billed[charge.node, gpu.index] += round(gpu.share * 1e6)
        assert max(billed.values(), default=0) <= 1e6
    assert len(billed) >= 3


def any_limits(rng):
    limits = {"gpu": 1, "mem": rng.choice([1000, 2500, 9000, 13500, 39000, None])}
    limits["cores"] = rng.choice([None, None, 10, 10, 50, 50, 90, 100])
    return {key: value for key, value in limits.items() if value}


@pytest.mark.parametrize(
    ("pods", "hours"),
    [
        ([{"mem": 14400, "cores": 10}, {"mem": 1600, "cores": 90}], [0.9, 0.1]),
        ([{"mem": 4000}], [0.25]),
        ([{"mem": 4000, "cores": 25}], [0.25]),
        ([{"mem": 100, "cores": 100}], [1]),
        ([{"gpu": 1, "cores": 30}], [1]),
    ],
)
async def test_a_share_costs_its_part_of_the_memory(rig, leader, pods, hours):
    for number, limits in enumerate(pods):
        rig.run(f"t{number}/p{number}", **limits)
    await hours_pass(rig, leader, 1)
    assert list((await rig.hours()).values()) == hours


async def test_stored_time_keeps_its_price_when_the_rule_changes(rig, monkeypatch):
    """The released servers stored the part of the compute, if that was more."""
    with monkeypatch.context() as patch:
        patch.setattr("consumers.accounting.books.held_gpus", lambda *_: (HeldGpu("T4", 0.9, 0),))
        await (old := await rig.boot()).lead()
        rig.run("red/a", mem=1600, cores=90)
        await hours_pass(rig, old, 2)
        rig.now += HOUR / 2
        await old.round()
    spans = [(0, 2.5 * HOUR), (HOUR, 2 * HOUR), (2.25 * HOUR, 2.5 * HOUR)]
    before = [await rig.hours(*span) for span in spans]
    assert before == [{"red": 2.25}, {"red": 0.9}, {"red": 0.225}]
    rig.servers.clear()
    rig.now += 0.01
    await (new := await rig.boot()).lead()
    await hours_pass(rig, new, 2)
    rig.end("a")
    await hours_pass(rig, new, 3)
    assert [await rig.hours(*span) for span in spans] == before
    assert await rig.hours() == {"red": 2.45}


async def test_an_edit_of_a_label_counts_from_its_moment(rig, leader):
    rig.run("red/a", gpu=1, labels={"team": "x"})
    await leader.round()
    for team in "yz":
        rig.now += 900
        rig.running["a"]["metadata"]["labels"] = {"team": team}
        leader.see(rig.running["a"])
    rig.now += 1800
    want = {"x": 0.25, "y": 0.25, "z": 0.5}
    assert await rig.hours(by=("label:team",), server=leader) == want
    await leader.round()
    assert await rig.hours(by=("label:team",)) == want


def test_a_mig_instance_of_nvidias_plugin_is_sized_by_its_profile():
    world = World()
    world.add_node("a", MIG_CARD, mode="observe")
    manifest = pod(spec={"nodeName": "a"})
    manifest["spec"]["containers"][0]["resources"] = {"limits": {"nvidia.com/mig-1g.10gb": 2}}
    world.offer(manifest)
    (gpu,) = held_gpus(world.view, world.view.ledger.get("uid-p"))
    assert (gpu.model, round(gpu.share, 2)) == ("H100", 0.25)


async def test_too_many_rows_are_refused(rig, leader, monkeypatch):
    monkeypatch.setattr("consumers.accounting.report.MAX_ROWS", 1)
    rig.run("red/a", mem=100)
    rig.run("red/b", mem=100)
    await hours_pass(rig, leader, 1)
    with pytest.raises(UsageError, match="ask for one namespace"):
        await rig.report(by=("pod",))


def test_the_kubelets_cards_and_time_slices():
    world = World()
    agent = world.add_node("a", card(16000, "T4"), card(80000, "H100"), mode="observe")
    run_pod(world, "p", gpu=1)

    def held():
        world.tick(agent.pod_resources())
        return held_gpus(world.view, world.view.ledger.get("uid-p"))

    assert held() == (HeldGpu("", 1),)
    agent.given = {"p": ("a-1",)}
    assert held() == (HeldGpu("H100", 1, 1),)
    agent.given, agent.offered = {"p": ("a-0::2",)}, [f"a-0::{n}" for n in range(4)]
    assert held() == (HeldGpu("T4", 0.25, counts=1),)


def test_a_hold_is_not_accounted():
    world = World()
    books = Books(world.view)
    world.add_node("a", 16000)
    world.filter(pod(mem=100))
    assert world.view.ledger.get("uid-p")
    world.view.pod_gone("uid-p")
    assert [type(each) for each in books.draft(closing=True)] == [Watched]


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("accounts.json", (None, 7200, 7190, 360, 0)),
        (
            "accounts-owners.json",
            (Owner(("research", "speech"), "ada", "Job/train", "asr"), 7200, 0, 0, 5400),
        ),
    ],
)
def test_version_1_is_read_as_it_was_meant(name, meant):
    found = []
    reading = Reading(
        0, 2e9, lambda pod, *amounts: found.append((pod.owner, *amounts[:4])), owners=True
    )
    list(reading.fold((FIXTURES / name).read_bytes()))
    assert found == [meant]


def test_a_stored_failure_of_a_card_is_read_as_it_was_meant():
    found = []
    reading = Reading(0, 2e9, lambda pod, held_s, *_: found.append((*pod.gpus, round(held_s))))
    reading.fold((FIXTURES / "accounts-failed-card.json").read_bytes())
    assert [each for each in found if each[1]] == [
        (HeldGpu("Tesla T4", 0.25, 0, counts=0.6), 3600),
        (HeldGpu("Tesla T4", 0, 0, counts=0.6), 1800),
    ]

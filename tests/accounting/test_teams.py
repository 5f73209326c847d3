"""Hours by team, person, job and day, their guaranteed part, and recent use after a restart."""

import contextlib
import json
import random
from datetime import UTC, datetime

import pytest

from consumers.accounting.recall import recall
from consumers.explain.sight import Sight
from consumers.state.ledger import Stage
from pipeline.accounts import KEY
from pipeline.bus.base import BusError
from pipeline.teams import Payer
from pipeline.topics import Topic
from pipeline.zones import read_zone
from tests.accounting.conftest import EPOCH
from tests.support.manifests import pod
from tests.support.quotas import elastic, kai_queue, team

HOUR = 3600
GUARANTEED = "guaranteed_gpu_hours"
OURS = {"schedulerName": "gpubus"}


async def passes(rig, hours):
    """Every server has a round at once, and then one an hour."""
    for step in (0, *[HOUR] * int(hours), hours % 1 * HOUR):
        rig.now += step
        for server in rig.servers:
            server.world.now = rig.now
            server.world.view.now = rig.now
            server.world.view.quotas.tick()
            await server.round()


async def by_team(rig, *span, key="gpu_hours", **options):
    found = await rig.report(*span, by=["team"], server=rig.servers[0], **options)
    return [(item["team"], item["parent"], round(item[key], 3)) for item in found.items]


async def guaranteed(rig, *span, by=("pod",)):
    return await rig.hours(*span, key=GUARANTEED, by=by, server=rig.servers[0])


async def test_a_team_has_its_childrens_hours_and_every_pod_is_in_one(rig, leader):
    rig.apply(team("org"), team("lab", parent="org"), team("red", parent="lab"), team("org-b", "b"))
    rig.apply(elastic("soft", 8), team("twin", "elsewhere"), kai_queue("q"))
    for key in ("red/a", "lab/b", "b/c", "soft/d", "lone/e", "twin/f"):
        rig.bind(key, mem=2000)
    rig.bind("red/g", model="H100", gpu=1)
    rig.bind("any/h", mem=2000, labels={"kai.scheduler/queue": "q"})
    await passes(rig, 8)
    assert await by_team(rig) == [
        ("lone", None, 1),
        ("namespace:twin", None, 1),
        ("org", None, 10),
        ("lab", "org", 10),
        ("red", "org/lab", 9),
        ("org-b", None, 1),
        ("q", None, 1),
        ("soft/team", None, 1),
    ]
    mixed = await rig.hours(by=("model", "team"), sight=Sight(frozenset({"red"})), server=leader)
    assert mixed == {f"{m}|{t}": n for m, n in (("H100", 8), ("T4", 1)) for t in ("org", "lab", "red")}  # fmt: skip


@pytest.mark.parametrize("served", [True, False])
async def test_hours_stay_with_the_team_in_which_they_were_used(rig, leader, served):
    rig.apply(team("old", "x"))
    rig.bind("x/a", gpu=1)
    await passes(rig, 1.5)
    if not served:
        rig.servers.clear()
    rig.apply(team("old", "y"), team("new", "x"))
    if not served:
        await (await rig.boot()).lead()
    await passes(rig, 2)
    assert await by_team(rig) == [("new", None, 2), ("old", None, 1.5)]


async def test_a_job_is_a_gang_or_a_workload_or_the_pod(rig, leader):
    def owned(kind, name):
        return {"ownerReferences": [{"kind": kind, "name": name, "uid": name, "apiVersion": "v1"}]}

    ada = {"annotations": {"gpubus.io/user": "ada"}}
    gang = {"scheduling.x-k8s.io/pod-group": "ring"}
    for name, metadata in {
        "a": owned("Job", "train") | ada,
        "b": owned("Job", "train"),
        "c": owned("Job", "train") | {"labels": gang},
        "d": owned("ReplicaSet", "llm-5d9") | {"labels": {"pod-template-hash": "5d9"}} | ada,
        "e": {},
    }.items():
        rig.bind(f"x/{name}", mem=2000, spec=OURS, metadata=metadata)
    await passes(rig, 8)
    assert await rig.hours(by=("job",), server=leader) == {
        "x/Deployment/llm": 1,
        "x/Job/train": 2,
        "x/e": 1,
        "x/ring": 1,
    }
    assert await rig.hours(by=("user",), server=leader) == {"None": 3, "ada": 2}


async def test_days_end_at_the_zones_midnight_also_when_the_clocks_change(rig):
    zone = read_zone("Australia/Adelaide")
    rig.now = datetime(2027, 4, 3, 22, tzinfo=zone).timestamp() - EPOCH
    rig.apply(team("x", guarantee={"T4": 1}))
    await (server := await rig.boot()).lead()
    rig.bind("x/a", gpu=1)
    await passes(rig, 10)
    rig.apply(team("x"))
    await passes(rig, 20)
    options = {"by": ("day",), "zone": zone, "server": server}
    assert await rig.hours(**options) == {"2027-04-03": 2, "2027-04-04": 25, "2027-04-05": 3}
    assert list((await rig.hours(key=GUARANTEED, **options)).values()) == [2, 8, 0]
    assert await rig.hours(by=("day",), server=server) == {"2027-04-03": 12.5, "2027-04-04": 17.5}


@pytest.mark.parametrize(
    ("quota", "hours"),
    [
        (team("x", guarantee={"T4": 0.5}), [0.25, 0.25, 0]),
        (team("x", guarantee={"T4": 4, "H100": 0.25}), [0.5, 0.5, 0.25]),
        (team("x", guarantee={"*": 1}), [0.25, 0.25, 0.5]),
        (team("x", guarantee={"T4": 0.5, "*": 0.75}), [0.375, 0.375, 0.5]),
        (elastic("x", 24000, key="nvidia.com/gpumem"), [0.125, 0.125, 0.25]),
        (team("x"), [0, 0, 0]),
    ],
)
async def test_a_guarantee_is_shared_among_the_pods_on_its_models(rig, leader, quota, hours):
    rig.apply(quota)
    rig.bind("x/a", mem=8000)
    rig.bind("x/b", mem=8000)
    rig.bind("x/c", model="H100", gpu=1)
    await passes(rig, 1)
    assert list((await guaranteed(rig)).values()) == hours
    (item,) = (await rig.report(server=leader)).items
    assert item["borrowed_gpu_hours"] == pytest.approx(2 - sum(hours), abs=1e-5)


async def test_a_hold_is_no_use(rig, leader):
    rig.apply(team("default", guarantee={"*": 1}))
    rig.bind("default/a", gpu=1)
    world = leader.world
    waiting = world.offer(pod("b", gpu=1))
    world.placer.prioritize(waiting, world.filter(pod("b", gpu=1)).passed, now=world.now)
    assert world.view.ledger.get("uid-b").stage is Stage.HELD
    await passes(rig, 1)
    assert await guaranteed(rig) == {"default/a": 1}


async def test_a_window_counts_for_any_span_and_a_parent_sums_its_children(rig, leader):
    since, until = (datetime.fromtimestamp(EPOCH + h * HOUR, UTC).isoformat() for h in (1.5, 2.25))
    window = {"from": since, "until": until, "guarantee": {"T4": 1}}
    rig.apply(team("org", guarantee={"*": 9}), team("x", parent="org", windows=[window]))
    rig.bind("x/a", gpu=1)
    for hours in (1.5, 0.75, 2):
        await passes(rig, hours)
    assert await by_team(rig, key=GUARANTEED) == [("org", None, 0.75), ("x", "org", 0.75)]
    assert await guaranteed(rig, 0, 1.75 * HOUR) == {"x/a": 0.25}
    assert await guaranteed(rig, 2 * HOUR) == {"x/a": 0.25}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("quota", [team("x", guarantee={"T4": 0.25}), elastic("x", 4000, key="nvidia.com/gpumem")])  # fmt: skip
async def test_crashes_and_failovers_change_no_guaranteed_hour(rig, seed, quota):
    """The team is guaranteed two of its pods, so each of n has 2/n."""
    rng, true_s = random.Random(seed), {}
    rig.apply(quota)
    rig.now += 0.5
    await (await rig.boot()).lead()
    for number in range(60):
        step = rng.choice(["begin"] * 4 + ["end"] * 3 + ["standby", "crash", "crash"])
        if step == "begin" and len(rig.running) < 8:
            rig.bind(f"x/p{number}", mem=2000)
        elif step == "end" and rig.running:
            rig.end(rng.choice(sorted(rig.running)))
        elif step == "standby" and len(rig.servers) < 2:
            await rig.boot()
        elif step == "crash":
            del rig.servers[0]
            await (rig.servers[0] if rig.servers else await rig.boot()).lead()
        seconds = rng.choice([100, 900, 2700])
        await passes(rig, seconds / HOUR)
        for name in rig.running:
            true_s[name] = true_s.get(name, 0) + seconds * min(1, 2 / len(rig.running))
    found = {key[2:]: hours * 8 * HOUR for key, hours in (await guaranteed(rig)).items()}
    assert found == pytest.approx(true_s, abs=5)


async def test_pods_that_end_while_no_server_runs_keep_their_part(rig, leader):
    rig.apply(team("x", guarantee={"T4": 0.5}))
    rig.now += 0.5
    rig.bind("x/deleted", mem=8000)
    rig.bind("x/finished", mem=8000)
    await passes(rig, 1.25)
    rig.servers.clear()
    rig.end("deleted")
    rig.now += 0.75 * HOUR
    rig.finish("finished")
    rig.bind("x/unseen", mem=8000)
    rig.now += HOUR
    rig.finish("unseen")
    await (await rig.boot()).lead()
    assert await guaranteed(rig) == {"x/deleted": 0.3125, "x/finished": 0.5, "x/unseen": 0.5}


async def as_released(rig, record):
    value = json.loads(record.value)
    for tenure in value["tenures"]:
        tenure.pop("owner"), tenure.pop("guaranteed_s", None)
    (value["watched"] or {}).pop("owners", None)
    await rig.bus.publish(Topic.ACCOUNTS, KEY, json.dumps(value).encode())


async def test_the_last_releases_records_add_up_and_are_named(rig, leader):
    rig.apply(team("t", "x", guarantee={"T4": 1}))
    rig.bind("x/a", gpu=1)
    await passes(rig, 2)
    stored = rig.bus.accounts
    rig.bus.keep_accounts(slice(0))
    for record in stored:
        await as_released(rig, record)
    rig.servers.clear()
    await (server := await rig.boot()).lead()
    await passes(rig, 1)
    assert await by_team(rig) == [("t", None, 1), ("x", None, 2)]
    assert await guaranteed(rig) == {"x/a": 1}
    assert await rig.unknown(by=["user"], server=server) == [(0, 2 * HOUR, "no-owners")]
    assert await rig.unknown(0, HOUR, server=server) == []


async def test_an_end_from_a_standby_of_the_last_release_keeps_the_team(rig, leader):
    rig.apply(team("t", "x", guarantee={"T4": 0.5}))
    rig.bind("x/a", gpu=1)
    await passes(rig, 1.5)
    rig.end("a")
    await leader.round()
    end = rig.bus.accounts[-1]
    rig.bus.keep_accounts(slice(-1))
    await as_released(rig, end)
    assert await by_team(rig, key=GUARANTEED) == [("t", None, 0.75)]


@pytest.mark.parametrize("fails", [False, True], ids=["healthy", "a card fails"])
@pytest.mark.parametrize("compute", [{}, {"cores": 90}], ids=["memory", "more compute"])
async def test_a_new_server_has_the_recent_use_that_an_old_one_has(rig, leader, compute, fails):
    def recent(server):
        teams = [server.world.view.quotas.team(Payer(*each)) for each in (["x"], ["y", "q"])]
        people = [*(each.recent for each in teams), teams[0].people["ada"]]
        return [each.rank(rig.clock()) for each in people]

    rig.apply(kai_queue("q"))
    rig.now += 0.5
    ada = {"annotations": {"gpubus.io/user": "ada"}}
    rig.bind("x/ended", mem=8000, spec=OURS, metadata=ada, **compute)
    rig.bind("x/ends-later", mem=4000)
    rig.bind("x/runs", mem=2000)
    early = {"creationTimestamp": rig.stamp(-900)}
    rig.bind("y/queued", model="H100", gpu=1, labels={"kai.scheduler/queue": "q"}, metadata=early)
    await passes(rig, 10)
    rig.fail("Xid 79" if fails else None)
    await passes(rig, 10)
    rig.end("ended")
    await passes(rig, 5)
    rig.finish("queued")
    await passes(rig, 30)
    new = await rig.boot()
    await passes(rig, 1)
    rig.end("ends-later")
    await passes(rig, 1)
    rig.bus.down = True
    with contextlib.suppress(BusError):
        await recall(rig.bus, new.books, new.world.view)
    rig.bus.down = False
    await recall(rig.bus, new.books, new.world.view)
    assert recent(new) == pytest.approx(recent(leader), abs=0.05)
    assert min(recent(new)) > 50
    ours, theirs = (each.world.view.past_runs.recent(0)[0] for each in (new, leader))
    assert [run[:6] for run in ours] == [run[:6] for run in theirs]
    lengths = [[run.end_s - run.start_s for run in runs] for runs in (ours, theirs)]
    assert ours[1].waited_s == pytest.approx(900, abs=2)
    assert lengths[0] == pytest.approx(lengths[1], abs=2)

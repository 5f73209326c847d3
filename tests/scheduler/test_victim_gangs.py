"""A gang as a victim: its members without GPUs, and an eviction that is cut short."""

import asyncio
import contextlib

import pytest

from consumers.scheduler.actions import Evict
from consumers.scheduler.eviction.drain import leaving, tenants_of
from pipeline.cordon import EMPTY_PREFIX
from pipeline.evictions import Cause
from pipeline.kube.client import ApiError
from tests.support.manifests import waiter
from tests.support.preempting import READY
from tests.support.quotas import Teams, elastic, member
from tests.support.reclaiming import ReclaimingRig, owned

GANG = {"gang": "g", "size": 3}
ON_CPU = {"spec": {"nodeName": "cpu"}}


def with_head(make=owned, **head):
    """Two workers, on the nodes a and b, and their head."""
    rig = ReclaimingRig()
    rig.world.offer(make("head", **GANG, **ON_CPU, **head) | {"status": READY})
    workers = [owned(f"w{n}", owner="job", gpu=1, **GANG) for n in range(2)]
    for node in "ab":
        rig.node(node, [16000])
    for worker in workers:
        rig.filter(worker)
    rig.place_gang(workers)
    return rig


def drain(rig, text="drain"):
    rig.edit("a", annotations={EMPTY_PREFIX + "a-0": text})


@pytest.mark.parametrize(("priority", "want"), [(4, ["head", "w0", "w1"]), (5, []), (9, [])])
async def test_a_gang_goes_only_if_the_preemptor_outranks_its_head_too(priority, want):
    rig = with_head(priority=priority)
    rig.filter(waiter("urgent", gpu=1, priority=5))
    await rig.run(3)
    assert sorted(rig.evicted) == want


@pytest.mark.parametrize(("allowed", "want"), [(3, ["head", "w0", "w1"]), (2, [])])
@pytest.mark.parametrize("cause", ["preemption", "drain"])
async def test_a_head_counts_against_its_gangs_budget(cause, allowed, want):
    rig = with_head(owner="job")
    rig.budget("job", allowed)
    drain(rig) if cause == "drain" else rig.filter(waiter("urgent", gpu=1, priority=5))
    await rig.run(3)
    await rig.empty()
    assert sorted(rig.evicted) == want


async def test_a_head_without_a_controller_is_drained_only_by_force():
    rig = with_head(waiter)
    drain(rig)
    await rig.empty()
    assert rig.evicted == []
    charges = tenants_of(rig.view, "a", ["a-0"])
    (found,) = leaving(rig.view, charges, force=False)
    assert "--force" in found.obstacle
    drain(rig, "drain,force")
    await rig.empty()
    assert sorted(rig.evicted) == ["head", "w0", "w1"]


@pytest.mark.parametrize(("least", "priority", "goes"), [(16, 9, True), (0, 0, True), (0, 9, False)])  # fmt: skip
async def test_a_heads_priority_is_no_shield_against_a_guarantee(least, priority, goes):
    """Without a guarantee, `b` has no quota and only its priority."""
    rig = Teams(elastic("a", 0), elastic("b" if least else "c", 16))
    rig.node("n", [16384])
    rig.world.offer(member("a-head", priority=priority, **GANG, **ON_CPU))
    rig.submit(*(member(name, mem=8192, **GANG) for name in ("a1", "a2")))
    rig.submit(member("b1", mem=16384, priority=5))
    assert sorted(await rig.settle()) == ["a-head", "a1", "a2"] * goes


async def cut_short(cause, after):
    """The API server stops answering `after` so many evictions. The watch shows each edit."""
    rig = with_head()
    call = rig.call

    async def watched(method, path, body=None, **options):
        reply = await call(method, path, body, **options)
        if method == "PATCH" and "/pods/" in path:
            name = path.rpartition("/")[2]
            edited = rig.world.manifests[name]["metadata"]["annotations"]
            edited = edited | body["metadata"]["annotations"]
            rig.world.update(name, metadata={"annotations": {k: v for k, v in edited.items() if v}})
        return reply

    rig.call, rig.status = watched, None
    rig.refuse = lambda name, dry_run: "/" not in name and not dry_run and len(rig.evicted) == after
    drain(rig) if cause == "Drained" else rig.filter(waiter("urgent", gpu=1, priority=5), ["a"])
    await rig.run(1)
    await rig.empty(1)
    assert len(rig.evicted) == after
    rig.refuse = lambda name, dry_run: False
    if cause != "Drained":
        rig.world.end("urgent")
    return rig


def successor(old):
    """A leader that knows only what the API server has."""
    rig = ReclaimingRig()
    for uid, manifest in ((f"uid-{name}", each) for name, each in old.world.manifests.items()):
        if old.view.resident(uid):
            rig.world.offer(manifest)
    return rig


async def look_after_gangs(rig, seconds=20):
    await rig.run(seconds)


@pytest.mark.parametrize("failover", [False, True])
@pytest.mark.parametrize("cause", ["Preempted", "Drained"])
async def test_an_eviction_is_finished_though_the_member_in_the_way_has_gone(cause, failover):
    rig = await cut_short(cause, after=1)
    (first,) = rig.events
    in_the_way = {name for name in ("w0", "w1") if rig.world.node_of(name) == "a"}
    rest = {"head", "w0", "w1"} - {first[0], *in_the_way}
    if failover:
        rig.world.end(first[0])
        rig, rest = successor(rig), rest | in_the_way - {first[0]}
    else:
        rig.world.end(first[0], *in_the_way)
        rig.events.clear()
    rig.world.offer(owned("again", owner="job", gpu=1, **GANG))
    await look_after_gangs(rig)
    assert sorted(rig.events) == [(name, cause, first[2]) for name in sorted(rest)]


@pytest.mark.parametrize("ends", range(2))
async def test_an_eviction_is_finished_whichever_victim_ends_while_no_server_runs(ends):
    old = await cut_short("Preempted", after=1)
    rest = sorted({"head", "w0", "w1"} - set(old.evicted))
    old.world.end(*old.evicted, rest.pop(ends))
    rig = successor(old)
    await look_after_gangs(rig)
    assert rig.evicted == rest


async def test_an_eviction_that_took_nobody_is_forgotten():
    rig = await cut_short("Preempted", after=0)
    await look_after_gangs(rig)
    rig.world.end("w0")
    for leader in (rig, successor(rig)):
        await look_after_gangs(leader)
        assert leader.evicted == []


async def test_a_gang_that_is_whole_again_stays():
    rig = await cut_short("Preempted", after=1)
    rig.world.end(*rig.evicted)
    rig.world.offer(owned("again", **GANG, **ON_CPU))
    await look_after_gangs(rig)
    assert len(rig.evicted) == 1


async def test_the_rest_of_a_gang_waits_for_its_budget():
    rig = await cut_short("Preempted", after=1)
    guarded = min({"head", "w0", "w1"} - set(rig.evicted))
    rig.refuse, rig.status = lambda name, dry_run: name == guarded, 429
    await look_after_gangs(rig)
    assert len(rig.evicted) == 1
    rig.refuse = lambda name, dry_run: False
    await look_after_gangs(rig)
    assert len(rig.evicted) == 3


STORED = '{"event": "Drained", "text": "Why", "uids": ["gone", "uid-x", "uid-head"]}'


@pytest.mark.parametrize(("text", "want"), [(STORED, [("head", "Drained", "Why")]), ("{", [])])
async def test_a_stored_mark_counts_if_it_can_be_read_and_only_for_its_own_gang(text, want):
    rig = ReclaimingRig()
    rig.node("a", [16000], owned("x", gpu=1))
    rig.world.offer(owned("head", annotations={"gpubus.io/gang-eviction": text}, **GANG, **ON_CPU))
    await look_after_gangs(rig)
    assert rig.events == want


@pytest.mark.parametrize(("refused", "gone"), [("", 20), ("w3", 16)])
async def test_a_large_gang_goes_several_at_a_time_and_each_with_its_record(refused, gone):
    rig, names = ReclaimingRig(), [f"w{n}" for n in range(20)]
    for name in names:
        rig.world.offer(waiter(name, mem=1, gang="g", size=20))
    call, flying, most = rig.call, [], [0]

    async def slowly(method, path, *rest, **options):
        flying.append(path)
        most[0] = max(most[0], len(flying))
        await asyncio.sleep(0)
        flying.remove(path)
        return await call(method, path, *rest, **options)

    rig.call, rig.refuse = slowly, lambda name, dry_run: name == refused and not dry_run
    with pytest.raises(ApiError) if refused else contextlib.nullcontext():
        await rig.evictor.evict(Evict([f"uid-{n}" for n in names], Cause.PRIORITY, "for a test"))
    assert most == [16]
    assert rig.evicted == [name for name in names if name != refused][:gone]
    assert len(rig.events) == gone


def beside_a_gang(other_node):
    """Node a has a lone pod and one member of a gang, whose others fill node b."""
    rig = ReclaimingRig()
    rig.node("a", [16000] * 2, owned("lone", gpu=1))
    rig.node("b", [16000] * other_node)
    workers = [owned(f"w{n}", gpu=1, gang="g", size=1 + other_node) for n in range(1 + other_node)]
    for worker in workers:
        rig.filter(worker)
    rig.place_gang(workers)
    return rig


@pytest.mark.parametrize(("other_node", "spared"), [(2, True), (1, False)])
async def test_a_pod_is_spared_if_a_gang_that_goes_anyway_frees_enough(other_node, spared):
    rig = beside_a_gang(other_node)
    rig.filter(waiter("urgent", gpu=2, priority=5))
    await rig.run(2)
    gang = [f"w{n}" for n in range(1 + other_node)]
    assert sorted(rig.evicted) == ["lone"] * (not spared) + gang


@pytest.mark.parametrize(("size", "spared"), [(3, True), (4, False)])
async def test_a_gang_that_preempts_a_gang_takes_no_pod_that_it_then_does_not_need(size, spared):
    rig = beside_a_gang(2)
    for n in range(size):
        rig.filter(waiter(f"u{n}", gpu=1, priority=5, gang="urgent", size=size))
    await rig.run(3)
    assert sorted(rig.evicted) == ["lone"] * (not spared) + ["w0", "w1", "w2"]
    assert len(rig.view.ledger.claims) == size


async def test_no_gang_goes_if_a_later_victim_may_not():
    rig = beside_a_gang(1)
    rig.refuse = lambda name, dry_run: name == "lone"
    rig.filter(waiter("urgent", gpu=2, priority=5))
    await rig.run(3)
    assert (rig.evicted, rig.view.ledger.claims) == ([], set())

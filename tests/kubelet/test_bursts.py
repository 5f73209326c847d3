"""Pods that reach a real kubelet together, in shuffled order, and differ only in their booking."""

import asyncio
import contextlib
import itertools
import signal

import pytest

from agents.plugin.checkpoint import FILE_NAME
from tests.kubelet.pods import booking, refusal
from tests.kubelet.rig.cri import EXITS_AT_ONCE
from tests.kubelet.rig.node import PLUGINS, TICKETS
from tests.support.manifests import container, pod
from tests.support.servers import until

CARDS = 60
MIB = 2048


def gpu(name, **options):
    return container(name, gpu=1, mem=MIB, **options)


def init(name):
    return gpu(name) | {"command": [EXITS_AT_ONCE]}


SAME = [([], [gpu("a")])] * 30
MIXED = [
    ([init("a")], [gpu("b")]),
    ([init("a"), init("b")], [container("plain")]),
    ([gpu("a", sidecar=True)], [gpu("b")]),
    ([init("a"), gpu("b", sidecar=True)], [container("plain")]),
    ([], [gpu("a"), container("plain"), gpu("b")]),
] * 6
WAYS = {"by ticket": TICKETS, "without": ()}


def plan(shapes):
    """Manifests and bookings by pod name. Every GPU container has a card of its own."""
    manifests, bookings, indexes = {}, {}, itertools.count()
    for number, (first, main) in enumerate(shapes):
        name = f"p{number:02}"
        manifests[name] = pod(name, *main, init=first)
        users = [c["name"] for c in (*first, *main) if c["resources"]["limits"]]
        bookings[name] = booking(**{user: (next(indexes), MIB) for user in users})
    return manifests, bookings


async def burst(pods, manifests, bookings):
    for manifest in manifests.values():
        await pods.create(manifest)
    await pods.bind_shuffled(bookings)


def assert_each_got_its_own(pods, decided, count):
    right, wrong = pods.audit(decided)
    assert (len(right), wrong) == (count, set()), set(map(refusal, decided.values()))


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
async def test_every_container_gets_its_own_card_and_limit(rig, pods, way):
    await rig.start_agent(CARDS, "--mps", *way)
    await burst(pods, *plan(MIXED))
    assert_each_got_its_own(pods, await pods.decided(), 60)


async def burst_through(blow, rig, pods, shapes, count, way):
    """Strikes a quarter of the way in. Returns the names of the pods that were then rejected."""
    agent = await rig.start_agent(CARDS, "--mps", *way)

    def answers():
        return agent.log.read_text().count(" gets GPU-")

    binding = asyncio.ensure_future(burst(pods, *plan(shapes)))
    await until(lambda: answers() >= count // 4, every=0.002)
    async with blow(rig, pods):
        assert answers() < count
    await binding
    await rig.until_offered(CARDS * 48)
    assert "refused a container" not in agent.log.read_text()
    return [name for name, each in (await pods.running()).items() if refusal(each)]


async def until_registered_again(rig):
    await until(
        lambda: (rig.holder or rig.agent).log.read_text().count("registered nvidia.com/gpu") > 1
    )


@contextlib.asynccontextmanager
async def kubelet_killed(rig, pods):
    """A new kubelet waits for no plugin. So that load cannot decide that race, the runtime is slow."""
    rig.kubelet.stop()
    yield
    written = (PLUGINS / FILE_NAME).stat().st_mtime_ns
    rig.runtime.listing.clear()
    try:
        rig.kubelet.start()
        await until_registered_again(rig)
        await until(lambda: (PLUGINS / FILE_NAME).stat().st_mtime_ns > written)  # It has the slots.
    finally:
        rig.runtime.listing.set()


@contextlib.asynccontextmanager
async def kubelet_killed_and_agent_late(rig, pods):
    async def rejected():
        return any(map(refusal, await pods.items()))

    rig.kubelet.stop()
    yield
    rig.agent.send(signal.SIGSTOP)
    rig.kubelet.start()
    await until(rejected)
    rig.agent.send(signal.SIGCONT)
    await until_registered_again(rig)


@contextlib.asynccontextmanager
async def agent_killed(rig, pods):
    rig.agent.stop()
    yield
    rig.agent.start()
    if not rig.holder:
        await until_registered_again(rig)


async def assert_no_pod_is_lost(blow, rig, pods, shapes, count, way=()):
    assert await burst_through(blow, rig, pods, shapes, count, way) == [], "rejected"
    assert_each_got_its_own(pods, await pods.running(), count)


@pytest.mark.parametrize("case", [(SAME, 30, ()), (MIXED, 60, TICKETS)], ids=["without", "by ticket"])  # fmt: skip
async def test_a_kubelet_that_is_killed_mid_burst_rejects_no_pod(rig, pods, case):
    await assert_no_pod_is_lost(kubelet_killed, rig, pods, *case)


async def test_that_check_fails_if_the_agent_is_late(rig, pods):
    with pytest.raises(AssertionError, match="rejected"):
        await assert_no_pod_is_lost(kubelet_killed_and_agent_late, rig, pods, SAME[:12], 12)


async def test_an_agent_that_is_killed_mid_burst_fails_no_pod(rig, pods):
    await assert_no_pod_is_lost(agent_killed, rig, pods, MIXED, 60, TICKETS)


async def test_without_tickets_it_at_least_gives_no_wrong_card(rig, pods):
    # The kubelet fails for good a pod that it admits while no plugin is connected.
    lost = await burst_through(agent_killed, rig, pods, SAME, 30, ())
    right, wrong = pods.audit(await pods.running())
    assert (len(right), wrong) == (30 - len(lost), set())


async def test_an_agent_that_is_told_to_stop_first_serves_the_pods_that_are_due(rig, pods):
    agent = await rig.start_agent(CARDS, "--mps")
    rig.kubelet.send(signal.SIGSTOP)  # So that they are all still due once the deadline has passed.
    try:
        await burst(pods, *plan(SAME[:4]))
        agent.send(signal.SIGTERM)
        await until(lambda: "waiting for" in agent.log.read_text() or agent.exit_code is not None)
    finally:
        rig.kubelet.send(signal.SIGCONT)
    await agent.finish()
    admitted = {(each["status"]["phase"] == "Failed", "startTime" in each["status"]) for each in await pods.items()}  # fmt: skip
    assert admitted == {(False, True)}
    assert "stopping although" not in agent.log.read_text()


async def test_guessing_the_oldest_pod_fails_the_burst_and_prestart_stops_each_wrong_card(
    rig, pods
):
    await rig.start_agent(CARDS, "--mps", variant="oldest-first")
    await burst(pods, *plan(SAME))
    decided = await pods.decided()
    with pytest.raises(AssertionError):
        assert_each_got_its_own(pods, decided, 30)
    assert any("not booked for this container" in str(refusal(each)) for each in decided.values())
    right, wrong = pods.audit(decided)
    print(f"{30 - len(right)} of 30 guesses were wrong")
    assert wrong == set()

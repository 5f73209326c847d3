"""Preemption against the real kube-scheduler, over Kafka so that the server can be killed."""

import asyncio
import json
import os
import signal

import pytest

from tests.support.manifests import container, pod
from tests.support.servers import until

FLAGS = ["--bus=kafka"]
CARD = {"model": "X", "memory_mib": 16384}
NODES = [
    {"name": "one", "gpus": [CARD]},
    {"name": "two", "cpu": 4, "gpus": [CARD, CARD]},
    {"name": "eight", "gpus": [CARD] * 8},
]
SLOW = {"sim.gpubus.io/stop-seconds": "600"}
BUDGETS = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"


@pytest.fixture(scope="module", autouse=True)
def _priorities(stack):
    stack.kubectl("create", "priorityclass", "high", "--value=100")
    stack.kubectl("create", "priorityclass", "polite", "--value=100", "--preemption-policy=Never")


def ranked(name, rank=None, on="one", cpu=0, card=None, **limits):
    main = container(**limits)
    main["resources"]["requests"] = {"cpu": str(cpu)}
    spec = {"terminationGracePeriodSeconds": 600} | ({"priorityClassName": rank} if rank else {})
    manifest = pod(
        name,
        main,
        on=on,
        spec=spec,
        annotations=SLOW | ({"nvidia.com/use-gpuuuid": card} if card else {}),
    )
    manifest["metadata"]["labels"] = {"app": name}
    return manifest


async def run(cluster, *manifests):
    await cluster.create(*manifests)

    async def all_running():
        return {p["status"]["phase"] for p in await cluster.items()} == {"Running"}

    await until(all_running)


async def evicted(cluster):
    return {
        p["metadata"]["name"] for p in await cluster.items() if "deletionTimestamp" in p["metadata"]
    }


async def cards_of_two(cluster):
    return [gpu["uuid"] for gpu in (await cluster.nodes())["two"]["gpus"]]


@pytest.mark.parametrize("restart", [False, True], ids=["plain", "server killed"])
async def test_the_preemptor_gets_the_room_and_the_small_waiters_do_not(stack, cluster, restart):
    await run(cluster, ranked("low", gpu=1))
    await cluster.create(*(ranked(f"small-{n}", mem=8192) for n in range(6)))
    await cluster.refused("small-5", "not enough free GPU memory")
    await cluster.create(ranked("urgent", "high", mem=12288))
    assert await until(lambda: evicted(cluster)) == {"low"}
    await cluster.refused("urgent", "other pods are stopping to make room")
    if restart:
        pid = stack.pid("server")
        os.kill(pid, signal.SIGKILL)
    await cluster.delete("low", gracePeriodSeconds=0)
    assert await cluster.bound("urgent") == {"main": [(0, 12288)]}
    result = await cluster.settled(7)
    assert (result.bound, await evicted(cluster)) == (1, set())


async def test_one_round_of_evictions_on_one_card(cluster):
    first, second = await cards_of_two(cluster)
    await run(
        cluster,
        *(ranked(f"low-{n}", on="two", mem=8192, card=(first, second)[n % 2]) for n in range(4)),
    )
    await cluster.create(ranked("urgent", "high", on="two", gpu=1))
    await cluster.refused("urgent", "other pods are stopping to make room")
    await asyncio.sleep(7)  # Two retries later.
    gone = await evicted(cluster)
    assert gone in ({"low-0", "low-2"}, {"low-1", "low-3"})
    for name in gone:
        await cluster.refused(
            name, "Evicted to make room on a GPU of two for default/urgent", bound=True
        )
        await cluster.delete(name, gracePeriodSeconds=0)
    await cluster.bound("urgent")


@pytest.mark.parametrize(
    ("node", "small", "large"),
    [("eight", {"gpu": 1}, {"gpu": 8}), ("one", {"mem": 2048}, {"gpu": 1})],
    ids=["whole cards", "shares"],
)
async def test_a_pod_that_needs_eight_victims_gets_them_and_starts(cluster, node, small, large):
    victims = {f"low-{n}" for n in range(8)}
    await run(cluster, *(ranked(name, on=node, **small) for name in victims))
    await cluster.create(ranked("urgent", "high", on=node, **large))

    async def all_evicted():
        return await evicted(cluster) == victims

    await until(all_evicted)
    for name in victims:
        await cluster.delete(name, gracePeriodSeconds=0)
    await cluster.bound("urgent")


async def test_nobody_is_evicted_in_vain_against_a_budget_or_for_a_polite_pod(cluster):
    await run(cluster, ranked("low", mem=4096), ranked("peer", "high", mem=8192))
    budget = {
        "metadata": {"name": "b"},
        "spec": {"minAvailable": 1, "selector": {"matchLabels": {"app": "low"}}},
    }
    await cluster.create(ranked("vain", "high", mem=12288), ranked("polite", "polite", mem=8192))
    await cluster.refused("polite", "not enough free GPU memory")
    await asyncio.sleep(1)
    assert await evicted(cluster) == set()
    await cluster.api.call("POST", BUDGETS, budget)
    await cluster.create(ranked("urgent", "high", mem=8192))
    await cluster.refused("urgent", "not enough free GPU memory")
    await asyncio.sleep(1)
    assert await evicted(cluster) == set()
    await cluster.api.call("DELETE", f"{BUDGETS}/b")
    assert await until(lambda: evicted(cluster)) == {"low"}


async def test_the_schedulers_own_victims_are_vetoed_where_no_card_would_follow(cluster):
    await run(
        cluster,
        ranked("hog", on="two", cpu=4, mem=1),
        ranked("peer", "high", on="two", gpu=2, mem=12288),
    )
    calls = await cluster.metric('verb_seconds_count{verb="preempt"')
    await cluster.create(ranked("urgent", "high", on="two", cpu=2, mem=8192))
    await cluster.refused("urgent", "Insufficient cpu")
    await asyncio.sleep(2)
    assert 0 < await cluster.metric('verb_seconds_count{verb="preempt"') - calls < 10
    assert await evicted(cluster) == set()


async def test_the_schedulers_own_victims_are_completed_where_one_more_frees_a_card(cluster):
    first, second = await cards_of_two(cluster)
    await run(
        cluster,
        ranked("hog", on="two", cpu=4, mem=1, card=first),
        ranked("peer", "high", on="two", mem=12288, card=first),
        ranked("low", on="two", gpu=1, card=second),
    )
    await cluster.create(ranked("urgent", "high", on="two", cpu=2, mem=8192))

    async def both_evicted():
        return await evicted(cluster) == {"hog", "low"}

    await until(both_evicted)
    for name in ("hog", "low"):
        await cluster.delete(name, gracePeriodSeconds=0)
    assert await cluster.bound("urgent") == {"main": [(1, 8192)]}


async def test_the_scheduler_gets_no_victims_for_a_pod_that_has_been_deleted(cluster):
    await run(cluster, ranked("low", gpu=1))
    (withdrawn,) = await cluster.create(ranked("withdrawn", "polite", mem=1))

    async def queued(expected):
        return ("withdrawn" in (await cluster.http("/v1/queue"))[1]) == expected

    await until(lambda: queued(True))
    await cluster.delete("withdrawn")
    await until(lambda: queued(False))
    victims = {"one": {"Pods": [await cluster.pod("low")]}}
    reply = await cluster.verb("preempt", {"Pod": withdrawn, "NodeNameToVictims": victims})
    assert reply == {"NodeNameToMetaVictims": {}}


async def test_preempt_takes_whole_victims_and_empty_lists(cluster):
    await run(cluster, ranked("low", gpu=1))
    low = await cluster.pod("low")
    urgent, plain = await cluster.create(ranked("u", "polite", mem=1), pod("plain"))
    victims = {"one": {"Pods": [low], "NumPDBViolations": 1}, "two": {"Pods": None}}
    kept = {"one": {"Pods": [{"UID": low["metadata"]["uid"]}], "NumPDBViolations": 1}}
    for created, want in ((plain, kept), (urgent, {})):
        call = {"Pod": created, "NodeNameToVictims": victims, "NodeNameToMetaVictims": None}
        assert await cluster.verb("preempt", call) == {"NodeNameToMetaVictims": want}
    status, text = await cluster.http("/preempt", {"Pod": urgent})
    assert (status, "NodeNameToMetaVictims is missing" in json.loads(text)["Error"]) == (400, True)

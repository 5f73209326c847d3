"""Evictions for pods that need more than cards: each pays off, or nobody is evicted."""

import pytest

from consumers.state.stopping import LONGEST_GRACE_S
from tests.support.quotas import elastic
from tests.support.site import (
    CARD_MIB,
    DATA,
    HOST,
    NEVER,
    ZONE,
    Site,
    apart_from,
    job,
    near,
    singles,
    spread,
)

RDMA, STORAGE = "rdma/hca", "ephemeral-storage"
ALL_OF_A_NODE = {
    "cpu": ({}, {"cpu": 64}),
    "memory": ({}, {"memory": "256Gi"}),
    "a device": ({RDMA: 1}, {RDMA: 1}),
    "storage": ({STORAGE: "100G"}, {STORAGE: "60G"}),
    "huge pages": ({"hugepages-2Mi": "1Gi"}, {"hugepages-2Mi": "1Gi"}),
    "pods": ({"pods": 1}, {}),
}
each_resource = pytest.mark.parametrize(("has", "needs"), ALL_OF_A_NODE.values(), ids=list(ALL_OF_A_NODE))  # fmt: skip


@each_resource
@pytest.mark.parametrize("cards", [1, 2], ids=["beside a free card", "on all cards"])
def test_a_guarantee_is_returned_whatever_else_the_borrower_holds(has, needs, cards):
    site = Site(2, has=has)
    site.apply(elastic("a", 0), elastic("b", 32))
    site.submit(job("a/borrower", gpu=cards, needs=needs), job("b/owner", gpu=1, needs=needs))
    assert (site.evicted, site.nodes_of("owner")) == (["borrower"], "a")


@each_resource
@pytest.mark.parametrize("gpu", [1, 0], ids=["with a card", "without"])
def test_a_gang_preempts_for_any_resource(has, needs, gpu):
    site = Site(2, 2, has=has)
    site.submit(singles("low", 2, needs=needs, **({"gpu": 1} if gpu else {})))
    site.submit(job("train", 2, priority=1000, gpu=1, needs=needs))
    assert (sorted(site.evicted), site.nodes_of("train")) == (["low0", "low1"], "ab")


ONE_A_NODE = {
    "anti-affinity": {"spec": apart_from("train")},
    "a host port": {"port": 29500},
    "spread": {"spec": spread("train")},
}


@pytest.mark.parametrize("rule", ONE_A_NODE.values(), ids=list(ONE_A_NODE))
def test_a_gang_that_has_to_spread_takes_its_victims_on_each_node(rule):
    site = Site(4, 4)
    site.recreated.add("web")
    site.submit(singles("web", 8, gpu=1), job("train", 2, priority=10, gpu=2, **rule))
    site.run(150, every=5)
    assert (len(site.evicted), site.nodes_of("train"), site.nodes_of("web")) == (4, "ab", "aabb")


@pytest.mark.parametrize("rule", ["anti-affinity", "a host port"])
def test_a_gang_that_can_never_run_evicts_nobody_and_has_no_room_held(rule):
    site = Site(4, 4)
    site.submit(singles("web", 8, gpu=1), job("train", 3, priority=10, gpu=2, **ONE_A_NODE[rule]))
    site.run(150, every=5)
    assert (site.evicted, site.earmarks()) == ([], {})


@pytest.mark.parametrize(("priority", "want"), [(99, ""), (0, "aa")])
def test_a_gang_evicts_only_where_its_volume_is(priority, want):
    site = Site(2, 2)
    site.volume_on("a")
    site.submit(singles("there", 2, gpu=1, on="a", priority=priority))
    site.submit(singles("elsewhere", 2, gpu=1, needs={"cpu": 32}, priority=-5))
    site.submit(job("train", 2, priority=10, gpu=1, needs={"cpu": 8}, spec=DATA))
    site.run(150, every=5)
    assert (len(site.evicted), site.nodes_of("train")) == (len(want), want)
    assert site.nodes_of("elsewhere") == "bb"


@pytest.mark.parametrize("key", [HOST, ZONE])
@pytest.mark.parametrize("whose", ["its own", "the victims'"])
def test_a_gang_preempts_the_gang_that_it_may_not_be_near(whose, key):
    site = Site(4, 4, zones="xx")
    theirs, own = ({}, apart_from("low", key))[:: 1 if whose == "its own" else -1]
    theirs = theirs and apart_from("train", key)
    site.submit(job("low", 2, gpu=1, port=80, spec=theirs), job("other", gpu=1, priority=-1))
    site.submit(job("train", 2, priority=1000, gpu=1, spec=own))
    assert (sorted(site.evicted), len(site.nodes_of("train"))) == (["low0", "low1"], 2)


def test_a_victim_may_be_on_another_node_of_the_domain():
    site = Site(1, 2, zones="xx")
    site.submit(job("low", gpu=1, on="a"))
    site.submit(job("train", priority=1, gpu=2, spec=apart_from("low", ZONE)))
    assert (site.evicted, site.nodes_of("train")) == (["low"], "b")


@pytest.mark.parametrize(("caches", "want"), [(1, ["other"]), (2, ["cache1"])])
def test_the_last_neighbour_that_a_pod_needs_is_never_its_victim(caches, want):
    site = Site(caches + 1)
    site.submit(singles("cache", caches, gpu=1), job("other", gpu=1, priority=5))
    site.submit(job("train", priority=10, gpu=1, spec=near("cache")))
    assert (site.evicted, site.nodes_of("train")) == (want, "a")


@pytest.mark.parametrize(("least", "want"), [(0, []), (16, ["low0", "low1"])])
def test_a_borrower_evicts_its_own_only_for_quota_that_no_owner_waits_for(least, want):
    site = Site(2, 2)
    site.apply(elastic("a", least), elastic("b", 48))
    site.submit(singles("a/low", 2, gpu=1, on="a"), job("peer", gpu=1, on="b"))
    site.submit(job("b/owner", 3, gpu=1, spec=NEVER), job("a/high", gpu=1, priority=100))
    site.run(100, every=5)
    assert bool(site.evicted) == bool(site.nodes_of("high"))
    assert site.evicted == want


@pytest.mark.parametrize("who", ["its owner", "gpubus"])
def test_nobody_waits_for_ever_for_a_pod_with_a_years_grace(who):
    site, year = Site(2), {"terminationGracePeriodSeconds": 365 * 86400}
    site.apply(elastic("a", 0), elastic("b", 32))
    site.submit(job("a/quick", gpu=1), job("a/slow", gpu=1, spec=year))
    site.stubborn.add("slow")
    if who == "its owner":
        site.cluster.delete("slow")
    site.submit(job("b/owner", gpu=1))
    site.run(LONGEST_GRACE_S, every=10)
    assert site.nodes_of("quick") == "a"
    site.run(60, every=10)
    assert (site.nodes_of("quick"), site.nodes_of("owner")) == ("", "a")


@pytest.mark.parametrize("how", ["reclaim", "move"])
def test_held_room_is_not_claimed_by_a_job_behind(how):
    site = Site(4, 1, 1)
    site.apply(elastic("a", 0), elastic("b", 96))
    owned = job("a/borrower", mem=100, on="b" if how == "reclaim" else None)
    site.submit(singles("peer", 3, gpu=1, on="a", priority=99), job("high", gpu=1, on="c"), owned)
    site.submit(job("b/big", gpu=4, priority=10), job("b/small", gpu=1, on="a"))
    site.run(100, every=5)
    assert (site.evicted, site.nodes_of("small"), site.earmarks()["big"]) == ([], "", "a")


HEALTH = {
    "ready": ("Running", "True", {}, 0, False),
    "pending": ("Pending", "False", {}, 0, True),
    "crash-looping while the others are enough": ("Running", "False", {}, 1, True),
    "crash-looping while they are not": ("Running", "False", {}, 0, False),
    "crash-looping, and always allowed to go": ("Running", "False", {"unhealthyPodEvictionPolicy": "AlwaysAllow"}, 0, True),
}  # fmt: skip


@pytest.mark.parametrize(("phase", "ready", "policy", "healthy", "goes"), HEALTH.values(), ids=list(HEALTH))  # fmt: skip
def test_a_budget_protects_whom_the_api_server_would(phase, ready, policy, healthy, goes):
    site = Site(1)
    site.submit(web := job("web", gpu=1))
    status = {"phase": phase, "conditions": [{"type": "Ready", "status": ready}]}
    budget = {
        "kind": "PodDisruptionBudget",
        "metadata": {"name": "web"},
        "spec": {"selector": {"matchLabels": {"app": "web"}}} | policy,
        "status": {"disruptionsAllowed": 0, "currentHealthy": healthy, "desiredHealthy": 1},
    }
    site.apply(web[0] | {"status": status}, budget)
    site.submit(job("urgent", gpu=1, priority=1))
    assert site.nodes_of("urgent") == "a" * goes


def test_sizes_in_powers_of_ten_fill_a_node_to_the_byte():
    site = Site(8, has={"memory": "1000G"})
    site.submit(job("train", 8, gpu=1, needs={"memory": "125G"}))
    assert site.nodes_of("train") == "a" * 8


@pytest.mark.parametrize("size", [1, 2], ids=["pod", "gang"])
@pytest.mark.parametrize(
    ("cards", "asks"),
    [(4, {"gpu": 1, "needs": {"cpu": 16}}), (1, {"mem": CARD_MIB // 4})],
    ids=["for the node's CPU", "for one card"],
)
def test_a_job_does_not_wait_for_the_victims_of_a_later_claim(cards, asks, size):
    site = Site(cards)
    site.submit(singles("low", 4, **asks))
    site.stubborn.update(f"low{number}" for number in range(4))
    site.submit(job("first", size, priority=9, **asks))
    own = list(site.evicted)
    site.submit(job("second", priority=5, **asks))
    site.end(*own)
    assert (len(site.evicted), site.nodes_of("first")) == (size + 1, "a" * size)
    site.end(site.evicted[-1])
    assert site.nodes_of("second") == "a"


@pytest.mark.parametrize("cards", [(3, 3, 2), (3, 2, 3), (2, 3, 3)])
@pytest.mark.parametrize("full", [False, True], ids=["in free room", "by preemption"])
def test_unlike_members_that_spread_are_placed_in_the_order_that_works(full, cards):
    site = Site(8, 2)
    if full:
        site.submit(job("low", gpu=4))
    options = {"priority": 9, "spec": spread("train")}
    site.submit([job("train", 3, gpu=gpu, **options)[at] for at, gpu in enumerate(cards)])
    assert (site.evicted, site.nodes_of("train")) == (["low"] * full, "aab")


def test_the_room_of_a_stopping_pod_goes_to_the_older_job_though_that_pauses_between_searches():
    site = Site(2, 1)
    site.submit(job("first", gpu=2, priority=5), job("low", gpu=1))
    site.submit(job("older", gpu=2, priority=5))
    site.run(70)
    site.cluster.delete("first")
    site.submit(job("newer", 2, gpu=1, priority=5))
    site.end("first")
    assert (site.nodes_of("older"), site.nodes_of("newer"), site.evicted) == ("a", "", [])


def test_a_replica_evicts_nobody_if_the_start_of_its_fellow_will_open_a_free_node():
    site = Site(4, 2)
    site.submit(singles("low", 2, gpu=1, spec={"nodeSelector": {HOST: "b"}}))
    site.submit(singles("web", 3, gpu=1, priority=5, spec=spread("web")))
    site.run(3)
    assert (len(site.evicted), site.nodes_of("web")) == (1, "aab")


@pytest.mark.parametrize("priority", [0, 9])
def test_members_with_shares_of_two_cards_get_the_cards_on_which_all_of_them_fit(priority):
    site = Site(3)
    site.submit(job("low", gpu=2, mem=CARD_MIB // 3))
    site.submit(job("train", 2, gpu=2, mem=CARD_MIB * 2 // 5, priority=priority))
    assert (site.evicted, site.nodes_of("train")) == ([], "aa")


SOFT = {"topologyKey": ZONE, "maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway"}


@pytest.mark.parametrize("soft", [[], [SOFT]], ids=["hard alone", "with a preference"])
def test_a_later_hold_that_its_spread_counts_does_not_cost_a_pod_its_own(soft):
    site, app = Site(1, 3), {"app": "x"}
    site.submit(*(job(f"on-{n}", gpu=1, labels=app, priority=20, on=n) for n in "ab"))
    site.submit(job("full", gpu=2, priority=20))
    spec = spread("x")
    spec["topologySpreadConstraints"] += soft
    site.submit(
        job("high", gpu=1, priority=10, labels=app, spec=spec), job("low", gpu=1, labels=app)
    )
    site.end("full")
    assert (site.nodes_of("x"), site.evicted) == ("abbb", [])


def test_a_claim_opens_no_node_to_the_next_replica_of_a_spread_workload():
    site = Site(1, 4, zones="xy")
    site.submit(job("low", gpu=1, on="a"))
    site.stubborn.add("low")
    site.submit(singles("web", 3, gpu=1, priority=5, spec=spread("web", ZONE)))
    site.run(40)
    assert (site.evicted, site.nodes_of("web"), site.view.ledger.claims) == (["low"], "b", {"web1"})
    site.end("low")
    assert site.nodes_of("web") == "abb"


@pytest.mark.parametrize(
    ("old", "new", "want"),
    [
        ({"port": 80}, {"port": 80}, "b"),
        ({}, {"spec": apart_from("web", ZONE)}, "c"),
        ({"spec": apart_from("urgent", ZONE)}, {}, "c"),
    ],
    ids=["a port", "the job's anti-affinity", "the victim's anti-affinity"],
)
def test_a_replacement_without_gpus_does_not_return_to_where_it_was_in_the_way(old, new, want):
    site = Site(1, 1, 1, zones="xxy")
    site.submit(job("web", on="a", **old))
    site.apply(*job("urgent", priority=9, gpu=1, on="a", **new))
    site.cluster.settle()
    site.cluster.end("web")
    site.apply(*job("web+", labels={"app": "web"}, **old))
    assert site.scheduler.plain_pods.filter("web+", "abc").passed[0] == want

"""Cases written out one by one. Most are situations that the scheduler once got wrong."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from benchmarks.judge.case import (
    ANY,
    GANG_NAME,
    GANG_SIZE,
    GPU,
    H100,
    HOSTNAME,
    Case,
    Delete,
    Edit,
    Wait,
)
from benchmarks.judge.manifests import (
    FOR_EVER,
    PULLING,
    SUCCEED,
    UNGATE,
    UNREADY,
    Builder,
    Size,
    Workload,
)

NAMED: dict[str, Case] = {}
CARD = Size()
YEAR = 365 * 86400


def named(write: Callable[[Builder], None]) -> None:
    name = write.__name__.replace("_", "-")
    write(builder := Builder(name, f"n{len(NAMED)}"))
    NAMED[name] = builder.case


def _gang(name: str, sizes: list[Size], priority: int = 1000) -> Workload:
    return Workload(name, sizes, priority=priority, gang_size=len(sizes), owner="Job")


def _deployment(b: Builder, count: int, size: Size = CARD, team: str = "ml") -> tuple[str, ...]:
    return b.create(Workload("web", [size] * count, team, owner="ReplicaSet"))


def _end_one_by_one(b: Builder, keys: tuple[str, ...]) -> None:
    b.case.steps.extend(Delete(key, replaced=True) for key in keys)


@named
def eight_victims(b: Builder) -> None:
    b.node(8)
    _deployment(b, 8)
    b.create(Workload("train", [Size(8)], priority=1000))


@named
def many_shares_go(b: Builder) -> None:
    b.node(2)
    _deployment(b, 8, Size(mib=3600))
    b.create(Workload("train", [Size(2)], priority=1000))


@named
def reclaim_of_many(b: Builder) -> None:
    b.node(8)
    b.quota("a", GPU, 0)
    b.quota("b", GPU, 8)
    _deployment(b, 8, team="a")
    b.create(Workload("train", [Size(8)], "b"))


def _borrower_also_holds(b: Builder, borrowed: Size, wanted: Size) -> None:
    b.node(2, cpu=16, rdma=1)
    b.quota("a", GPU, 0)
    b.quota("b", GPU, 2)
    b.create(Workload("borrower", [borrowed], "a"))
    b.create(Workload("owner", [wanted], "b"))


@named
def borrower_holds_cpu(b: Builder) -> None:
    _borrower_also_holds(b, Size(2, cpu=15), Size(cpu=4))


@named
def borrower_holds_rdma(b: Builder) -> None:
    _borrower_also_holds(b, Size(2, rdma=1), Size(rdma=1))


def _two_full_nodes(b: Builder) -> None:
    b.node(4)
    b.node(4)
    _deployment(b, 8)


@named
def gang_with_anti_affinity(b: Builder) -> None:
    _two_full_nodes(b)
    b.create(replace(_gang("train", [Size(2)] * 2), apart=("train", HOSTNAME)))


@named
def gang_with_host_port(b: Builder) -> None:
    _two_full_nodes(b)
    b.create(replace(_gang("train", [Size(2)] * 2), port=29500))


@named
def gang_that_can_never_run(b: Builder) -> None:
    _two_full_nodes(b)
    b.create(replace(_gang("train", [Size(2)] * 3), apart=("train", HOSTNAME)))


@named
def gang_volume_on_a_full_node(b: Builder) -> None:
    full, short = b.node(2), b.node(2, cpu=8)
    b.create(Workload("serve", [CARD] * 2, priority=2000, node=full))
    b.create(Workload("web", [Size(cpu=4)] * 2, node=short, owner="ReplicaSet"))
    b.create(replace(_gang("train", [Size(cpu=2)] * 2), volume=b.volume("ml", full)))


@named
def gang_needs_rdma(b: Builder) -> None:
    b.node(2, rdma=1)
    b.node(2, rdma=1)
    _deployment(b, 2, Size(2, rdma=1))
    b.create(_gang("train", [Size(2, rdma=1)] * 2))


@named
def gang_repelled_by_a_low_gang(b: Builder) -> None:
    b.node(2)
    b.node(2)
    b.create(_gang("low", [Size(2)] * 2, priority=0))
    b.create(replace(_gang("train", [Size(2)] * 2), apart=("low", HOSTNAME)))


@named
def victim_for_quota_that_is_spoken_for(b: Builder) -> None:
    first, second = b.node(2), b.node(1)
    b.quota("a", GPU, 0)
    b.quota("b", GPU, 2)
    b.create(Workload("other", [CARD], "free", priority=2000, node=first))
    b.create(Workload("low", [CARD], "a", node=second))
    b.create(Workload("owner", [Size(2)], "b"))
    b.create(Workload("high", [CARD], "a", priority=100, node=second))


@named
def borrower_never_stops(b: Builder) -> None:
    b.node(2)
    b.quota("a", GPU, 0)
    b.quota("b", GPU, 2)
    (deaf,) = b.create(Workload("deaf", [CARD], "a", grace=YEAR, stops_after=FOR_EVER))
    b.create(Workload("other", [CARD], "a"))
    b.case.steps.append(Delete(deaf))
    b.create(Workload("owner", [CARD], "b"))
    b.case.steps.append(Wait(400))


@named
def guarantee_respects_held_room(b: Builder) -> None:
    first, second = b.node(4), b.node(1)
    b.quota("a", GPU, 0)
    b.quota("b", GPU, 4)
    b.quota("c", GPU, 1)
    b.create(Workload("borrower", [CARD], "a", node=second))
    b.create(Workload("other", [CARD], "free", priority=2000, node=first))
    b.create(Workload("train", [Size(4)], "b", priority=1000, never_preempts=True))
    b.create(Workload("late", [CARD], "c"))


@named
def large_gang_goes_whole(b: Builder) -> None:
    b.node(8)
    b.node(8)
    b.create(_gang("low", [CARD] * 16, priority=0))
    b.create(Workload("urgent", [CARD], priority=1000))


def _under_a_budget(b: Builder, status: dict[str, object], policy: str = "") -> None:
    b.node(1)
    b.budget("ml", {"app": "web"}, 1, policy)
    b.case.steps.append(Edit(_deployment(b, 1), status))
    b.create(Workload("urgent", [CARD], priority=1000))


@named
def pending_pod_under_a_budget(b: Builder) -> None:
    _under_a_budget(b, PULLING)


@named
def crashing_pod_under_a_budget(b: Builder) -> None:
    _under_a_budget(b, UNREADY, "AlwaysAllow")


@named
def forged_missing_member(b: Builder) -> None:
    b.node(8)
    keys = b.create(Workload("tiny", [Size(mib=1)]))
    labels = {GANG_NAME: "forged", GANG_SIZE: "2"}
    b.case.steps.append(Edit(keys, {"metadata": {"labels": labels}}))
    b.create(Workload("forged", [Size(8)], gang_size=2))
    b.create(Workload("honest", [CARD]))


@named
def forged_member_passes_its_elder(b: Builder) -> None:
    b.node(2)
    keys = b.create(Workload("tiny", [Size(mib=1)]))
    (other,) = b.create(Workload("other", [CARD]))
    b.create(Workload("honest", [CARD]))
    labels = {GANG_NAME: "forged", GANG_SIZE: "2"}
    b.case.steps.append(Edit(keys, {"metadata": {"labels": labels}}))
    b.create(Workload("forged", [CARD], gang_size=2))
    b.case.steps.append(Delete(other))


@named
def room_is_held_for_rdma(b: Builder) -> None:
    b.node(4, rdma=4)
    keys = _deployment(b, 4, Size(rdma=1))
    b.create(Workload("train", [Size(4, rdma=4)], priority=1000, never_preempts=True))
    _end_one_by_one(b, keys)


@named
def nothing_is_held_without_storage(b: Builder) -> None:
    short = b.node(8, cpu=16, storage_gib=100)
    b.node(8, storage_gib=100)
    b.create(Workload("busy", [Size(cpu=14)], node=short))
    huge = Size(8, cpu=8, storage_gib=200)
    b.create(Workload("huge", [huge], priority=1000, never_preempts=True))
    b.create(Workload("small", [CARD] * 15))


@named
def gang_of_unlike_members(b: Builder) -> None:
    b.node(8)
    b.node(8)
    b.create(_gang("train", [Size(cards) for cards in (4, 3, 3, 2, 2, 2)]))


@named
def wait_begins_at_the_gate(b: Builder) -> None:
    b.node(2)
    b.create(Workload("serve", [CARD]))
    keys = b.create(Workload("parked", [Size(2)], gated=True))
    b.case.steps.extend([Wait(45000), Edit(keys, UNGATE)])
    b.create(Workload("small", [CARD]))


@named
def gangs_in_churn(b: Builder) -> None:
    b.node(4)
    b.node(4)
    shapes = [[2, 2, 2], [1, 1], [4, 2], [1, 1, 1], [2, 2], [3, 3]]
    gangs = [b.create(_gang(f"run{n}", [Size(c) for c in s], 0)) for n, s in enumerate(shapes)]
    b.case.steps.extend(Edit(keys, SUCCEED) for keys in gangs * 2)


@named
def gang_straddles_a_guarantee(b: Builder) -> None:
    b.node(8)
    b.team("x", guarantee={ANY: 1})
    b.team("y", guarantee={ANY: 7})
    b.create(replace(_gang("train", [CARD] * 8), team="x"))
    b.create(Workload("owed", [Size(4)], "y"))


@named
def guarantee_knows_its_model(b: Builder) -> None:
    b.node(2)
    b.node(2, model=H100)
    b.team("batch", guarantee={"T4": 2})
    b.team("serving", guarantee={"H100": 2})
    b.create(Workload("sweep", [CARD] * 2, "batch", priority=100, model="H100"))
    b.create(Workload("infer", [CARD] * 2, "serving", model="H100"))


@named
def outsider_yields_to_a_guarantee(b: Builder) -> None:
    b.node(4)
    b.team("x", guarantee={ANY: 2})
    b.create(Workload("web", [CARD] * 4, "free", priority=100, owner="ReplicaSet"))
    b.create(Workload("owed", [CARD] * 3, "x"))


def _flood(b: Builder, teams: str) -> None:
    """On 32 cards the teams come in turn with 40 pods each, and then some of each one's end."""
    b.case = replace(b.case, flood=True)
    for _ in range(4):
        b.node(8)
    floods = [_deployment(b, 40, team=team) for team in teams]
    b.case.steps.extend(Delete(keys[at]) for at in range(3) for keys in floods)


def _two_roots(b: Builder, parent: Callable[..., None], leaf: Callable[..., None]) -> None:
    parent("x", guarantee={ANY: 12})
    parent("y", guarantee={ANY: 8}, weight=2)
    leaf("a", "x", guarantee={ANY: 8})
    leaf("b", "x", guarantee={ANY: 4}, weight=3)
    leaf("c", "y", guarantee={ANY: 8})
    _flood(b, "abc")


@named
def two_roots_of_teams(b: Builder) -> None:
    _two_roots(b, partial(b.team, listed=False), b.team)


@named
def two_roots_of_queues(b: Builder) -> None:
    _two_roots(b, b.queue, b.queue)


@named
def queue_with_a_priority(b: Builder) -> None:
    b.queue("a", guarantee={ANY: 4})
    b.queue("b", guarantee={ANY: 4}, weight=3)
    b.queue("c", priority=200, guarantee={ANY: 4}, limit={ANY: 10})
    _flood(b, "abc")

"""The pods that arrive. Their owners name no scheduler, so the webhook has to route them."""

import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from benchmarks.audit import Json
from benchmarks.chaos.facts import (
    BORROWER,
    GANG_LABEL,
    LARGE_VICTIMS,
    LENDER,
    SIZE_LABEL,
    UNLIMITED,
    JobKind,
    LargeKind,
)
from benchmarks.chaos.teams import GUARDED, PRIORITIES, WITH_BUDGET
from gpubus.sim.lifecycle import RUN_ANNOTATION, STOP_ANNOTATION

_CARD_MIB = 16384
POOL_LABEL = "pool"
MAIN_POOL, CARDS_POOL, SHARES_POOL = "main", "cards", "shares"
JOBS_POOL, SPARE_POOL = "jobs", "spare"
KEPT_CARDS = {CARDS_POOL: LARGE_VICTIMS, SHARES_POOL: 1, JOBS_POOL: 2, SPARE_POOL: 3}
"""Each is one node. Two are kept for large preemptions, one for Jobs and one for failed cards."""


def kept_node(pool: str) -> str:
    return f"node-{pool}"


def _container(name: str = "main", cpu: str = "100m", **limits: int) -> Json:
    named = {f"nvidia.com/{key.replace('_', '-')}": str(value) for key, value in limits.items()}
    resources = {"limits": named, "requests": {"cpu": cpu, "memory": "64Mi"}}
    return {"name": name, "image": "none", "resources": resources}


def _mig(profile: str) -> Json:
    container = _container()
    container["resources"]["limits"][f"nvidia.com/mig-{profile}"] = "1"
    return container


class Shape(NamedTuple):
    weight: int
    cards: float
    """About how much of the cluster it takes."""
    containers: list[Json]
    init_containers: tuple[Json, ...] = ()


_SIDECAR = _container("sidecar", gpumem=2048) | {"restartPolicy": "Always"}
_SHAPES = (
    Shape(12, 2048 / _CARD_MIB, [_container(gpumem=2048)]),
    Shape(20, 4096 / _CARD_MIB, [_container(gpumem=4096)]),
    Shape(16, 7000 / _CARD_MIB, [_container(gpu=1, gpumem=7000)]),
    Shape(10, 12000 / _CARD_MIB, [_container(gpumem=12000)]),
    Shape(8, 0.5, [_container(gpumem_percentage=50)]),
    Shape(8, 3000 / _CARD_MIB, [_container(gpumem=3000, gpucores=40)]),
    Shape(18, 1, [_container(gpu=1)]),
    Shape(2, 2, [_container(gpu=2)]),
    Shape(4, 8192 / _CARD_MIB, [_container(gpu=2, gpumem=4096)]),
    Shape(4, 9000 / _CARD_MIB, [_container(gpumem=6000), _container("second", gpumem=3000)]),
    Shape(3, 8000 / _CARD_MIB, [_container(gpumem=2048)], (_container("init", gpumem=8000),)),
    Shape(3, 6144 / _CARD_MIB, [_container(gpumem=4096)], (_SIDECAR,)),
    Shape(8, 2048 / _CARD_MIB, [_container(cpu="1500m", gpumem=2048)]),
    Shape(6, 1, [_container(cpu="1500m", gpu=1)]),
    Shape(3, 0.25, [_mig("1g.6gb")]),
    Shape(2, 0.5, [_mig("2g.12gb")]),
)
_GUARDED_SHAPES = (
    Shape(1, 2048 / _CARD_MIB, [_container(cpu="1500m", gpumem=2048)]),
    Shape(1, 4096 / _CARD_MIB, [_container(gpumem=4096)]),
)
_GUARDED_SHARE = 0.3
_GANG_SIZES = [2] * 66 + [3] * 15 + [4] * 11 + [8] * 4 + [16] * 2 + [32, 64]
_SMALL_MEMBERS = (
    Shape(3, 1, [_container(gpu=1)]),
    Shape(4, 4096 / _CARD_MIB, [_container(gpumem=4096)]),
    Shape(2, 2048 / _CARD_MIB, [_container(cpu="1500m", gpumem=2048)]),
    Shape(1, 0.25, [_mig("1g.6gb")]),
)
_LARGE_MEMBERS = (Shape(1, 512 / _CARD_MIB, [_container(gpumem=512)]),)
_SMALL_GANG = 4
_LARGE_SHARES = 2 * LARGE_VICTIMS
"""A preemption that keeps stopping early can still get through eight on a busy machine."""


def plain_pod(name: str) -> Json:
    return {
        "metadata": {"name": name, "namespace": "default"},
        "spec": {"containers": [_container()]},
    }


def gpu_pod(name: str, rng: random.Random, team: str = "default") -> tuple[Json, float]:
    """The manifest and its size in cards. Some end by themselves, and some are slow to stop."""
    (habit,) = rng.choices([{}, {RUN_ANNOTATION: "3"}, {STOP_ANNOTATION: "1"}], [7, 1, 2])
    if team in WITH_BUDGET and rng.random() < _GUARDED_SHARE:
        about = {"namespace": team, "labels": GUARDED}
        return _pod(about | {"name": name}, _pick(_GUARDED_SHAPES, rng), "")
    about = {"name": name, "namespace": team, "annotations": habit}
    shape = _pick(_SHAPES, rng)
    return _pod(about, shape, _priority(shape, rng))


def gang(name: str, team: str, size: int, rng: random.Random) -> list[tuple[Json, float]]:
    """Large ones ask for small shares, so that they can fit."""
    shape = _pick(_SMALL_MEMBERS if size <= _SMALL_GANG else _LARGE_MEMBERS, rng)
    about = {"namespace": team, "labels": {GANG_LABEL: name, SIZE_LABEL: str(size)}}
    priority = _priority(shape, rng)
    return [_pod(about | {"name": f"{name}-{at}"}, shape, priority) for at in range(size)]


def large_preemption(name: str, kind: LargeKind) -> tuple[list[Json], list[Json]]:
    """Victims that fill a node, and the pods of a job that needs all of it."""
    reclaims, pool = (
        kind.reason == "Reclaimed",
        SHARES_POOL if kind.form == "shares" else CARDS_POOL,
    )
    count = _LARGE_SHARES if kind.form == "shares" else LARGE_VICTIMS
    share = _container(gpumem=_CARD_MIB // count, gpucores=5)
    small = share if kind.form == "shares" else _container(gpu=1)
    large = _container(gpu={"cards": LARGE_VICTIMS, "shares": 1, "gang": 2}[kind.form])

    def pod(about: Json, container: Json, priority: str = "") -> Json:
        return _pod(about, Shape(1, 0, [container]), priority, pool)[0]

    team = BORROWER if reclaims else UNLIMITED
    names = (f"{name}-victim-{at}" for at in range(count))
    victims = [pod({"name": each, "namespace": team}, small) for each in names]
    team, priority = (LENDER, "") if reclaims else (UNLIMITED, "urgent")
    if kind.form != "gang":
        return victims, [pod({"name": name, "namespace": team}, large, priority)]
    size = LARGE_VICTIMS // 2
    about = {"namespace": team, "labels": {GANG_LABEL: name, SIZE_LABEL: str(size)}}
    return victims, [pod(about | {"name": f"{name}-{at}"}, large, priority) for at in range(size)]


def batch_job(name: str, kind: JobKind, pool: str) -> Json:
    """It says nothing of failures. Eight workers fill two cards, and none ends by itself."""
    labels = {GANG_LABEL: name, SIZE_LABEL: str(kind.workers)} if kind.workers > 1 else {}
    about = {"labels": labels, "annotations": {RUN_ANNOTATION: "86400"}}
    template, _ = _pod(about, Shape(1, 0, [_container(gpumem=_CARD_MIB // 4)]), "", pool)
    template["spec"]["restartPolicy"] = kind.restart_policy
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "namespace": UNLIMITED},
        "spec": {"parallelism": kind.workers, "completions": kind.workers, "template": template},
    }


def job_preemptor(name: str) -> Json:
    shape = Shape(1, 0, [_container(gpu=KEPT_CARDS[JOBS_POOL])])
    return _pod({"name": name, "namespace": UNLIMITED}, shape, "urgent", JOBS_POOL)[0]


def gang_sizes(rng: random.Random) -> Iterator[int]:
    """Every size occurs in each 100."""
    while True:
        yield from rng.sample(_GANG_SIZES, len(_GANG_SIZES))


def _pick(shapes: Sequence[Shape], rng: random.Random) -> Shape:
    return rng.choices(shapes, [shape.weight for shape in shapes])[0]


def _priority(shape: Shape, rng: random.Random) -> str:
    """Mostly for pods that need much of a card, since they have to evict more often."""
    return rng.choices(["", *PRIORITIES], [30, 40, 30] if shape.cards > 0.7 else [76, 14, 10])[0]


def _pod(metadata: Json, shape: Shape, priority: str, pool: str = MAIN_POOL) -> tuple[Json, float]:
    spec = {
        "containers": shape.containers,
        "initContainers": shape.init_containers,
        "restartPolicy": "Never",
        "nodeSelector": {POOL_LABEL: pool},
        "priorityClassName": priority,
    }
    return {"metadata": metadata, "spec": spec}, shape.cards

"""The scheduler keeps much between steps, and must always agree with one that has kept nothing."""

import random

import pytest

from consumers.placement.trial import place
from consumers.scheduler.order import RESERVE_AFTER_S
from consumers.scheduler.queue import Queue
from consumers.scheduler.ranking import Ranking
from consumers.state.reader import Reader
from tests.support.quotas import elastic, team
from tests.support.site import CARD_MIB, NEVER, Site, apart_from, job

ASKS = [{"gpu": 1}, {"gpu": 1}, {"gpu": 2}, {"gpu": 3}, {"mem": CARD_MIB // 2}, {"mem": CARD_MIB // 4, "gpu": 2}]  # fmt: skip
TEAMS = {
    "no quotas": [],
    "elastic": [elastic("x", 32, 64), elastic("y", 48)],
    "a tree": [team("p", limit={"*": 5}), team("x", parent="p", guarantee={"T4": 2}), team("y", parent="p")],
}  # fmt: skip


def event(site, draw, name, teams):
    pods = sorted(site.cluster.pods)
    if (kind := draw.random()) < 0.35 and pods:
        site.cluster.end(draw.choice(pods))
    elif kind < 0.45:
        site.cluster.advance(site.view.now + draw.choice([1, 600, 12 * 3600]))
    else:
        site.apply(*job(
            f"{draw.choice('xyz')}/{name}-" if teams else f"{name}-",
            draw.choice([1, 1, 1, 2]),
            priority=draw.choice([0, 0, 5, 9]),
            needs={"cpu": draw.choice([0, 0, 30])},
            labels={"app": draw.choice("uv")},
            spec=NEVER | (apart_from("u") if draw.random() < 0.1 else {}),
            on=draw.choice([None, None, None, "a"]),
            **draw.choice(ASKS),
        ))  # fmt: skip
    while site.cluster.settle():  # After a start, what is held may lag by a second.
        site.cluster.advance(site.view.now + 1)


def earmarks(ranking, now):
    return [(c.uid, c.node) for each in ranking.all_earmarks(now) for c in each.charges]


@pytest.mark.parametrize("teams", TEAMS.values(), ids=list(TEAMS))
@pytest.mark.parametrize("seed", range(8))
def test_no_job_waits_that_could_start_and_the_same_room_is_held(seed, teams):
    site, draw = Site(3, 2, 2, gate_over=seed % 3), random.Random(seed)
    view, queue, ranking = site.view, site.scheduler.queue, site.scheduler.ranking
    site.apply(*teams)
    for number in range(30):
        event(site, draw, f"j{number}", teams)
        for waiting in queue.jobs.values():
            held = ranking.against(waiting, view.now)
            assert not place(queue.evaluation, waiting.pods, queue.reach, held), number

        fresh = Ranking(view, queue, site.scheduler.plans, RESERVE_AFTER_S)
        assert earmarks(ranking, view.now) == earmarks(fresh, view.now), number

        order, heads = ranking.order(view.now), [line.jobs[0] for line in queue.lines.values()]
        merged = [line.jobs[0] for line in order.in_order(queue.lines.bands.items())]
        assert merged == sorted(heads, key=order.key), number

        other = Queue(view, reader := Reader(view.node), queue.evaluation)
        other.entries, reader.waiters = dict(queue.entries), set(view.unbound)
        other.sync(view.now)
        assert (other.jobs.keys(), len(other.lines)) == (queue.jobs.keys(), len(queue.lines))

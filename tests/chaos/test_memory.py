"""The memory check tells a small leak from bounded stores that fill."""

import functools
import uuid
from collections import deque

from cachetools import FIFOCache

from benchmarks.chaos.census import BOUNDED_BY_HAND, count_from
from benchmarks.chaos.memory import Growth, Sample
from consumers.accounting.books import Books
from consumers.placement.priced.mix import Mix
from consumers.state.pods import Arrival
from consumers.state.view import View
from pipeline.host import Host

PODS = 10_000


def growth(program, handle):
    before = Sample(1, 0, count_from([(program, "test")]))
    for _ in range(PODS):
        handle(str(uuid.uuid4()))
    return Growth(before, Sample(1, PODS, count_from([(program, "test")])))


def test_bounded_stores_may_fill():
    view, mix, last, cache = View(), Mix(), deque(maxlen=PODS), FIFOCache(PODS)
    cached = functools.lru_cache(PODS)(str.upper)

    def handle(uid):
        view.pod_gone(uid)
        mix.learn([Arrival(None, Host(), uid, ours=True)])
        last.append(cached(uid))
        cache[uid] = bytes(500)

    found = growth([view, mix, last, cache, cached], handle)
    assert abs(found.by_holder.total()) < 10_000, found
    assert sum(found.after.census.bounded.values()) > 5_000_000
    assert not found.leaks


def test_the_stores_that_are_set_apart_by_name_exist():
    bounded = count_from([([Books(View()), Mix()], "test")]).bounded
    assert bounded.keys() >= BOUNDED_BY_HAND


def test_one_uid_a_pod_is_found_and_its_holder_named():
    view = View()
    found = growth(view, lambda uid: view.unwatched.update({uid: 0}))
    assert found.leaks
    assert "allowed (View.unwatched +" in str(found)


def test_a_leak_is_found_inside_records_that_the_collector_does_not_track():
    kept = []
    assert growth(kept, lambda uid: kept.append(Arrival(None, Host(), uid * 4, ours=True))).leaks


def test_a_queue_or_a_cache_without_a_bound_is_a_leak():
    queue, cached = deque(), functools.cache(str.upper)
    assert growth(queue, lambda uid: queue.append(uid * 4)).leaks
    assert growth(cached, cached).leaks

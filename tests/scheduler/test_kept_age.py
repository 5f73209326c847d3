"""An evicted job keeps its age in the queue."""

import pytest

from consumers.state.view import View
from pipeline.events import encode
from pipeline.evictions import EVICTING_ANNOTATION, KEPT_AGE_ANNOTATION, Evicting, KeptAge
from pipeline.gangs import EVICTION_ANNOTATION, GangEviction
from tests.support.manifests import decoded, waiter
from tests.support.quotas import team
from tests.support.site import Site, job
from tests.support.teams import HOUR, Org

START = 1_800_000_000


def of(owner, manifests):
    for each in manifests:
        reference = {"kind": "StatefulSet", "name": owner, "uid": owner, "controller": True}
        each["metadata"]["ownerReferences"] = [reference]
    return manifests


@pytest.mark.parametrize("gate_over", [0, 1])
@pytest.mark.parametrize("size", [1, 2])
def test_it_starts_again_before_those_that_came_after_it(size, gate_over):
    site = Site(size, gate_over=gate_over)
    site.recreated.add("first")
    site.submit(of("first", job("first", size, gpu=1)), job("another", size, gpu=1))
    site.submit(job("urgent", gpu=size, priority=9))
    site.run(3)
    site.end("urgent")
    assert (site.nodes_of("first"), site.nodes_of("another")) == ("a" * size, "")


@pytest.mark.parametrize(("cards", "hours"), [(1, 5), (4, 1)])
def test_its_age_gives_it_no_right_to_evict_in_turn(cards, hours):
    """Only a long wait takes old pods for a share, or gives a turn to a job beyond its share."""
    org = Org(4, objects=[team("a"), team("b")])
    org.ask("b", 8)
    org.run(hours * HOUR, every=HOUR)
    (old,) = org.pods("a", gpu=cards)
    kept = KeptAge(uid=old["metadata"]["uid"], since=START - 99 * HOUR, evicted="gone")
    old["metadata"]["annotations"][KEPT_AGE_ANNOTATION] = kept.text()
    org.submit([old])
    org.rest()
    assert org.evicted == []
    for name in org.running():
        org.end(name)
    assert len(org.running("a")) == (cards == 1)


def made(name, age=0, owner="web", **options):
    return of(owner, [waiter(name, age, **{"gpu": 1} | options)])[0]


def victim(name, age, *, stopping=True, **note):
    text = Evicting(uid=f"uid-{name}", **{"keeps_age": True} | note).text()
    found = made(name, age, annotations={EVICTING_ANNOTATION: text}, spec={"nodeName": "a"})
    found["metadata"] |= {"deletionTimestamp": "2027-01-15T08:00:00Z"} if stopping else {}
    return found


def heir(name, age, evicted, uid=None):
    text = KeptAge(uid=uid or f"uid-{name}", since=START - age, evicted=f"uid-{evicted}").text()
    return made(name, annotations={KEPT_AGE_ANNOTATION: text})


def server(*listed):
    view = View()
    see(view, *listed)
    view.pods_listed(set(view.residents.all), 0)
    return view


def see(view, *manifests, now=0):
    for each in manifests:
        view.pod_seen(decoded(each), now=now)
    return {pod.name: START - pod.waits_since for pod in view.unbound.values()}


def test_a_standby_gives_each_place_to_one_pod_that_is_like_its_victim():
    view = server(made("waiting", 5))
    see(view, victim("old", 90), victim("older", 99), victim("idle", 70, keeps_age=False))
    see(view, victim("spared", 80, stopping=False))
    view.pod_gone("uid-older")
    unlike = made("other", owner="other"), made("larger", gpu=2)
    ages = see(view, *unlike, made("waiting", 5), made("one"), made("two"), made("three"))
    assert ages == {"waiting": 5, "other": 0, "larger": 0, "one": 99, "two": 90, "three": 0}
    assert view.unwritten.keys() == {"uid-one", "uid-two"}
    assert see(view, victim("old", 90), made("one"), made("four")) == ages | {"four": 0}
    see(view, heir("one", 99, "older"))
    assert not view.unwritten.get("uid-one")
    assert view.pods["uid-one"].queued_at == START


@pytest.mark.parametrize("order", [1, -1])
def test_a_new_server_finds_the_places_that_are_open_and_none_twice(order):
    pods = [heir("one", 99, "older"), made("two"), made("waiting", 5)]
    view = server(*[*pods, victim("old", 90), victim("older", 99)][::order])
    assert see(view, made("three")) == {"one": 99, "two": 90, "waiting": 5, "three": 0}


def test_a_second_eviction_hands_on_the_first_age():
    view, again = server(), victim("again", 3)
    again["metadata"]["annotations"] |= heir("again", 99, "first")["metadata"]["annotations"]
    assert see(view, again, made("third")) == {"third": 99}


def test_it_outlasts_anothers_gate():
    view = server(victim("old", 90))
    see(view, made("new", spec={"schedulingGates": [{"name": "kueue.x-k8s.io/admission"}]}))
    assert see(view, made("new"), now=START + 60) == {"new": 90}


def test_a_copied_note_and_a_late_pod_get_nothing():
    view = server(victim("old", 90))
    assert see(view, heir("copy", 99, "x", uid="uid-real"), now=2 * HOUR) == {"copy": 0}


def test_a_replacement_does_not_start_beside_members_that_are_yet_to_be_evicted():
    site, members = Site(4), job("g", 2, gpu=1)
    site.submit(members)
    for each in members:
        mark = GangEviction("Drained", "why", (each["metadata"]["uid"],))
        each["metadata"]["annotations"] = {EVICTION_ANNOTATION: encode(mark).decode()}
    site.apply(*members)
    site.cluster.delete("g0")
    first, second = (
        each | {"metadata": each["metadata"] | {"name": f"new{n}", "uid": f"new{n}"}}
        for n, each in enumerate(job("g", 2, gpu=1))
    )
    site.submit([first])
    assert "new0" in site.view.unbound
    site.cluster.delete("g1")
    site.submit([second])
    assert site.nodes_of("g") == "aa"

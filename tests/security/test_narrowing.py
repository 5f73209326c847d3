"""What a tenant is told where teams meet. Every name of another's has "quokka" in it."""

import json
from types import SimpleNamespace
from unittest import mock

import pytest
from aiohttp.test_utils import make_mocked_request

from consumers.api.items import DriftItem
from consumers.api.models import narrowed_node, node_item
from consumers.api.queue import QueueReads
from consumers.api.why import Why
from consumers.controllers.evictor import Evictor
from consumers.explain.narrowing import narrow_decision
from consumers.explain.quota_items import quota_items
from consumers.explain.sight import EVERYTHING, Sight
from consumers.metrics import Metrics
from consumers.scheduler.actions import Evict
from consumers.security.callers import CALLER, Caller
from pipeline.events import Decision, encode
from pipeline.routing import RoutingSettings
from tests.support.quotas import elastic, kai_queue, team
from tests.support.site import NEVER
from tests.support.teams import KEEP, Org

ZEBRA = Sight(frozenset(["zebra"]))


async def why(org, name, sight):
    async def call(method, path, **_):
        return encode(org.cluster.pods[name] if "/pods/" in path else {"metadata": {}})

    request = make_mocked_request("GET", f"/?pod=zebra/{name}")
    request[CALLER] = Caller("ann", sight)
    reads = QueueReads(org.view, org.scheduler, lambda: org.view.now)
    asking = Why(org.view, SimpleNamespace(call=call), reads, RoutingSettings())
    return encode(await asking.answer(request)).decode()


def behind_in_the_queue():
    org = Org(2, objects=[team("zebra"), team("quokka")])
    org.ask("zebra", 2, user="ann")
    org.run(600, every=60)
    org.ask("quokka", 2, user="quokka-bob", spec=NEVER)
    return (
        org,
        org.ask("zebra", spec=NEVER)[0],
        "It is the turn of another team's job, as another team",
    )


def behind_held_room():
    org = Org(2)
    org.ask("quokka")
    org.ask("quokka", gpu=2, priority=5, spec=NEVER)
    org.run(7200, every=600)
    return org, org.ask("zebra")[0], "held for another team's pod"


def beside_an_unwanted_neighbour():
    org = Org(2)
    org.ask("quokka", port=80)
    return org, org.ask("zebra", port=80)[0], "taken by another team's pod"


def owed_cards_that_are_too_young():
    org = Org(2, objects=[team("zebra", guarantee={"*": 2}), team("quokka", minRuntime="1h")])
    org.ask("quokka", 2)
    return org, org.ask("zebra")[0], "The first, another team's pod, is old enough"


def below_marked_pods():
    org = Org(1)
    org.ask("quokka", labels=KEEP)
    return org, org.ask("zebra", priority=5)[0], "such as another team's pod"


def while_its_victim_stops():
    org = Org(1)
    org.stubborn.update(org.ask("quokka"))
    return org, org.ask("zebra", priority=5)[0], "It waits for another team's pod to stop"


def after_its_victim_got_stuck():
    org, name, _ = while_its_victim_stops()
    org.run(1200, every=60)
    return org, name, "Another team's pod is stuck in Terminating"


def with_its_guarantee_lent():
    org = Org(4, objects=[elastic("zebra", 16), elastic("quokka", 16)])
    org.ask("quokka", 2)
    return org, org.ask("zebra", spec=NEVER)[0], "Another team borrows."


def under_a_shared_limit():
    parent = team("research", limit={"*": 3}) | {"spec": {"limit": {"*": 3}}}
    org = Org(8, objects=[parent, *(team(n, parent="research") for n in ("zebra", "quokka"))])
    org.ask("quokka", 3)
    return org, org.ask("zebra", gpu=4, spec=NEVER)[0], "allows with another team, and too little"


@pytest.mark.parametrize(
    "case",
    [
        behind_in_the_queue,
        behind_held_room,
        beside_an_unwanted_neighbour,
        owed_cards_that_are_too_young,
        below_marked_pods,
        while_its_victim_stops,
        after_its_victim_got_stuck,
        with_its_guarantee_lent,
        under_a_shared_limit,
    ],
)
async def test_why_names_only_another_team(case):
    org, name, words = case()
    whole, narrowed = [await why(org, name, sight) for sight in (EVERYTHING, ZEBRA)]
    assert "quokka" in whole or "allows, 3 are used" in whole
    assert "quokka" not in narrowed
    assert "3 are used" not in narrowed
    assert words in narrowed


async def test_no_remedy_tells_what_a_sibling_uses():
    org, name, _ = under_a_shared_limit()
    for sight, new in ((EVERYTHING, "7"), (ZEBRA, None)):
        remedies = json.loads(await why(org, name, sight))["remedies"]
        steps = [s for each in remedies for s in each["steps"] if s["kind"] == "raise-quota"]
        assert steps[0].get("new") == new
        assert ("7" in steps[0]["text"]) == bool(new)


def standings(org, *namespaces):
    items = filter(None, quota_items(org.scheduler, Sight(frozenset(namespaces))))
    return {each.key: each for each in items}


def test_a_teams_use_is_shown_to_its_members_and_a_parents_only_to_those_of_all_its_teams():
    parent = team("research") | {"spec": {"guarantee": {"T4": 4}}}
    own = team("zebra", "zebra", "quokka-shared", parent="research")
    org = Org(8, objects=[parent, own, team("quokka", parent="research")])
    for namespace in ("zebra", "quokka-shared", "quokka", "quokka-alone"):
        org.ask(namespace)
    seen = standings(org, "zebra")
    assert b"quokka" not in encode(seen)
    assert {key: each.cards.used for key, each in seen.items()} == {"research": None, "zebra": 2}
    assert (seen["research"].models["T4"].guarantee, seen["research"].recent_use) == (4, None)
    assert seen["research"].models["T4"].used is None
    assert standings(org, "zebra", "quokka")["research"].cards.used == 3


def test_a_label_buys_no_look_at_a_queue():
    org = Org(8, objects=[kai_queue("shared", 2), kai_queue("ours", 2), kai_queue("quokka", 2)])
    for namespace, queue in (("quokka", "shared"), ("zebra", "shared"), ("zebra", "ours")):
        org.ask(namespace, queue=queue)
    seen = standings(org, "zebra")
    assert b"quokka" not in encode(seen)
    assert {key: each.cards.used for key, each in seen.items()} == {"shared": None, "ours": 1}


def test_a_quotas_problems_name_no_other_team():
    grabs = elastic("zebra", 16, over=["zebra", "theirs"], name="wide")
    org = Org(8, objects=[team("quokka", "theirs", "twice"), team("zebra", "twice"), grabs])
    whole = [each.problems for each in quota_items(org.scheduler) if each]
    assert str(whole).count("Team quokka") == 2
    seen = standings(org, "zebra", "twice")
    assert "quokka" not in str([each.problems for each in seen.values()])
    assert "which has another team's quota" in seen["zebra/wide"].problems[0]


@pytest.mark.parametrize(("rival", "size"), [("quokka", 1), ("quokka", 2), ("zebra", 1)])
async def test_victims_learn_only_their_own_namespaces_job(rival, size):
    org, written = Org(2), []
    org.ask("zebra", size=2)
    org.apply(*(members := org.pods(rival, size=size, priority=9)))
    name = members[0]["metadata"]["labels"]["app"]
    with mock.patch.object(org.cluster, "_perform", wraps=org.cluster._perform) as perform:
        org.cluster.settle()
    (action,) = (c.args[0] for c in perform.call_args_list if isinstance(c.args[0], Evict))

    async def call(method, path, body=None, **_):
        written.extend([json.dumps(body)] if "/zebra/" in path and "eviction" not in path else [])
        return b"{}"

    victims = Org(2)
    victims.ask("zebra", size=2)
    evictor = Evictor(victims.view, SimpleNamespace(call=call), Metrics(victims.view))
    await evictor.evict(Evict(action.victims, action.cause, action.text, for_job=action.for_job))
    told = [each for each in written if "Evicted to make room" in each]
    assert len(told) == 4  # Each member's mark and event.
    assert all((name in each) == (rival == "zebra") for each in told)
    assert "quokka" not in str(written)
    decision = victims.view.decisions.take(1000)[-1]
    assert (name in decision.reason, decision.for_job) == (True, f"{rival}/{name}")
    assert narrow_decision(decision, Sight(frozenset(["zebra", rival]))) == decision
    assert b"quokka" not in encode(narrow_decision(decision, ZEBRA))


def test_history_has_no_old_reason_and_no_pod_without_a_namespace():
    old = Decision(kind="preempted", pod="zebra/a", reason="Evicted for quokka/b")
    assert "older release" in narrow_decision(old, ZEBRA).reason
    assert narrow_decision(old, EVERYTHING) == old
    assert narrow_decision(Decision(kind="warning", pod_uid="u"), ZEBRA) is None
    assert narrow_decision(fault := Decision(kind="gpu-unhealthy", node="a"), ZEBRA) == fault


def test_a_name_within_ones_own_stays():
    sight, text = Sight(frozenset(["team-a"])), "a/x, team-a/x, the gang a/x.y and a/x."
    hidden = "another team's pod"
    assert sight.text(text, ["a/x", "team-a/x", "a/x.y"]) == (
        f"{hidden}, team-a/x, {hidden} and {hidden}."
    )


def test_a_card_shows_neither_who_else_has_it_nor_how_busy_they_keep_it():
    org = Org(2, objects=[team("quokka")])
    (own,), _ = org.ask("zebra"), org.ask("quokka")
    node = node_item(org.view, org.view.node("a"))
    node.labels |= {"team": "quokka"}
    for gpu in node.gpus:
        gpu.measured_mib = gpu.utilization_percent = 50
    node.gpus[0].drift = [DriftItem(kind="unbooked", pod=None, measured_mib=1, booked_mib=0)]
    node.gpus[1].drift = [
        DriftItem(kind="over-share", pod="quokka/a", measured_mib=2, booked_mib=1)
    ]
    seen = narrowed_node(node, ZEBRA)
    assert b"quokka" not in encode(seen)
    assert {gpu.pods + gpu.teams: (gpu.booked_mib, gpu.measured_mib) for gpu in seen.gpus} == {
        (f"zebra/{own}", "zebra"): (16384, 50),
        ("another team's pod", "another team"): (16384, None),
    }
    assert "kubernetes.io/hostname" in seen.labels

"""What each page makes of the API's answers."""

import csv
import html
import re

import aiohttp
import pytest

from consumers.api.history import Entry, History
from consumers.api.items import Listing, OwnRights
from consumers.explain.answers import Answer, HeldRoom, Start
from consumers.explain.free_model import FreeModel
from consumers.explain.sight import ANOTHER_TEAM, ANOTHERS_POD
from consumers.explain.standings import Standings
from gpubus.console import node_watch
from gpubus.console.palette import Palette
from tests.console.canned import NOON, WIRE, card, hours, node, story, team, waiting
from tests.support.servers import until


@pytest.fixture
def get(address):
    async def get(page="", status=200):
        async with aiohttp.request("GET", address + page) as reply:
            assert reply.status == status
            return await reply.text()

    return get


def words(page):
    return " ".join(html.unescape(re.sub("<[^>]+>", " ", page.partition("<main")[2])).split())


def cells(page):
    found = re.findall(r'<i class="cell ([^"]*)" role="img" title="([^"]*)">([^<]*)', page)
    return [(mark, set(style.split()), title) for style, title, mark in found]


def rows(page):
    return re.findall(r'id="node-([^"]+)"', page)


async def test_each_state_of_a_card_has_a_mark_and_words(server, get):
    cards = [card(), card("speech", booked_mib=400), card("search", "speech"), card(mig=True)]
    cards += [
        card("speech", healthy=False, fault="Xid 79"),
        card(cordon="fan"),
        card(held_mib=1),
        card(),
    ]
    server.put(node("a", *cards))
    room = HeldRoom(node="a", gpus=[7], idle_gpus=1)
    server.answers["queue"] = Listing([waiting("ml/train", held=[room])])
    assert cells(await get()) == [
        ("", set(), "GPU 0: no pod"),
        ("sp", {"c1", "f4"}, "GPU 1: speech, 50% booked"),
        ("se+", {"c0", "s1", "f8"}, "GPU 2: search, speech, 100% booked"),
        ("M", {"mig"}, "GPU 3: no pod; MIG: empty"),
        ("✕", {"faulty", "c1", "f8"}, "GPU 4: speech, 100% booked; takes no pods: Xid 79"),
        ("C", {"cordoned"}, "GPU 5: no pod; is cordoned: fan"),
        ("H", {"held"}, "GPU 6: no pod; held for a job that waits"),
        ("H", {"held"}, "GPU 7: no pod; held for ml/train"),
    ]
    assert "held for ml/train" in words(await get("node?name=a"))
    server.answers["queue"] = Listing([])
    assert cells(await get())[7] == ("", set(), "GPU 7: no pod")


async def test_what_is_free_is_the_servers_figure(server, get):
    server.put(node("a", card()))
    free = FreeModel(model="NVIDIA H100", cards=8, whole=3, most_on_one_node=2, held=5)
    server.answers["free"] = Listing([free])
    assert "H100 3 of 8 free Up to 2 on one node 5 held" in words(await get())


@pytest.mark.parametrize(
    ("query", "shown"),
    [("", "abcd"), ("q=T4", "b"), ("q=c", "c"), ("team=ml", "a"), ("show=mig", "c"), ("show=trouble", "d"), ("show=held", "b"), ("show=empty", "a"), ("show=x", "abcd"), ("team=ml&show=mig", "")],
)  # fmt: skip
async def test_the_map_is_narrowed(server, get, query, shown):
    server.put(
        node("a", card("ml"), card()),
        node("b", card(model="T4", held_mib=1)),
        node("c", card(mig=True)),
    )
    server.put(node("d", card(), alive=False, refusal="agent silent"))
    assert sorted(rows(await get(f"?{query}"))) == list(shown)


async def test_other_teams_are_grey_and_lead_nowhere(server, get):
    server.put(node("a", card(ANOTHER_TEAM, pods=(ANOTHERS_POD,)), card()))
    server.answers["free"] = Listing([FreeModel(model="H100", held_on={"a": [1]})])
    assert cells(await get()) == [
        ("··", {"cx", "f8"}, "GPU 0: another team, 100% booked"),
        ("H", {"held"}, "GPU 1: no pod; held for a job that waits"),
    ]
    page = await get("node?name=a")
    assert ANOTHERS_POD in words(page)
    assert "jobs?name" not in page
    server.answers["rights"] = OwnRights(user="ada", namespaces=["ml"])
    assert re.search("Nothing of yours waits.*You see the work of ml\\.", words(await get("queue")))


def test_no_two_teams_share_a_mark():
    names = [
        "team-a",
        "team-b",
        "speech",
        "spam",
        "s",
        "ml/s",
        "语音",
        *(f"t-{n}" for n in range(50)),
    ]
    marks = [badge.mark for badge in map(Palette().badge, names)]
    assert marks[:4] == ["ta", "tb", "sp", "sa"]
    assert len(set(marks)) == len(names)


async def test_the_tree_of_teams(server, get):
    child = team("speech", 8, 10.5, 2.5, parent="research", depth=1, waiting_pods=3)
    server.answers["quotas"] = Standings([team("research", 16, 10.5), child], ["A note."])
    assert "re research 16 10.5 - - - - sp speech 8 10.5 2.5 - - 3 A note." in words(
        await get("teams")
    )


async def test_the_queue_is_by_team_and_person(server, get):
    start = Start(earliest_seconds=600, likely_seconds=1500, latest_seconds=7200, basis="history")
    items = [waiting("vision/a", 1, user="mira", start=start), waiting("ml/b", 2, user="ada")]
    items += [waiting(f"vision/sweep-{n}", 3 + n, user="tom") for n in range(6)]
    items += [waiting("vision/c", None, user="mira", reason="over quota")]
    server.answers["queue"] = Listing(items)
    vision, ml = words(await get("queue")).split("PERSON PLACE JOB GPUS WAITED STARTS IN REASON")[
        1:
    ]
    assert vision.strip() == (
        "mira 1 vision/a 1 1m ~25m (10m-2h) no room - vision/c 1 1m unknown over quota "
        "tom 3\N{EN DASH}8 vision/sweep-0 and 5 more like it 1 1m unknown no room ml ml"
    )
    assert ml.startswith(" ada 2 ml/b")
    assert "vision/" not in await get("queue?q=ADA")


async def test_a_long_queue_is_cut_and_can_be_searched(server, get):
    server.answers["queue"] = Listing([waiting(f"ml/j{n}", n + 1, priority=n) for n in range(450)])
    assert "50 more wait behind these" in words(await get("queue"))
    assert "450 ml/j449" in words(await get("queue?q=j449"))


async def test_evictions_lead_to_a_jobs_timeline(server, get):
    entry = Entry(time=NOON, kind="preempted", pod="ml/train-x7", jobs=("job/train",))
    server.answers["history"] = History(items=[entry], matched=1)
    assert 'href="./jobs?name=ml%2Fjob%2Ftrain"' in await get("jobs")
    assert server.queries["history"]["evicted"] == "true"
    server.answers["timeline"] = story(
        {"what": "queued"},
        {"what": "started", "nodes": ["a", "b"]},
        {"what": "evicted", "for_job": "ml/big", "reason": "Made room for ml/big"},
        {"what": "started", "again": True},
    )
    server.answers["why"] = Answer(pod="ml/w0", state="bound", summary="It runs on a.")
    text = words(await get("jobs?name=ml/w0"))
    assert dict(server.queries["timeline"]) == {"namespace": "ml", "job": "w0"}
    assert (
        "Part of job/train Mar 02 12:00:00 Queued 2 pods Mar 02 12:01:00 Started 2 pods on a , b "
        "Mar 02 12:02:00 Evicted 2 pods Made room for ml/big "
        "Mar 02 12:03:00 Started again 2 pods"
    ) in text
    assert "Now It runs on a." in text
    server.answers["why"] = 404, "it has gone"
    text = words(await get("jobs?name=ml/w0"))
    assert "Now It has gone." in text
    assert "out of date" not in text


async def test_a_tenant_finds_a_job_by_its_name_alone(server, get):
    server.answers["rights"] = OwnRights(user="ada", namespaces=["ml"])
    await get("jobs?name=w0")
    assert server.queries["timeline"]["namespace"] == "ml"


async def test_the_month_is_drawn_and_its_csv_has_no_formula(server, get):
    server.answers["report"] = hours((1, "=1+1", 3), (2, "=1+1", 4), (2, "ada", 10), by="user")
    page = await get("use?month=2026-03&by=user")
    assert server.queries["report"].getall("by") == ["day", "user"]
    assert server.queries["report"]["to"] == "2026-04-01T00:00:00+00:00"
    assert "<title>ada, 2026-03-02: 10.0 GPU-hours</title>" in page.replace(' class="label"', "")
    assert "=1+1 7.000 100% 7.000 ada 10.000 100% 10.000 total 17.000" in words(page)
    table = list(csv.reader((await get("use.csv?month=2026-03&by=user")).splitlines()))
    assert [row[:3] for row in table[:2]] == [
        ["day", "user", "gpu_hours"],
        ["2026-03-01", "'=1+1", "3.000000"],
    ]


async def test_the_chart_counts_a_childs_hours_once_and_joins_the_smallest(server, get):
    report = hours(*((1, f"t{n}", n) for n in range(1, 13)), (1, "child", 12), by="team")
    for item in report.items:
        item["parent"] = "t12" if item["team"] == "child" else None
    server.answers["report"] = report
    bars = dict(
        re.findall(r">([\w ]+), 2026-03-01: ([\d.]+)", await get("use?month=2026-03&by=team"))
    )
    assert (bars["all others"], sum(map(float, bars.values()))) == ("3.0", 78)


@pytest.mark.parametrize("month", ["2026-13", "2999-01", "soon", "0001-01"])
async def test_a_wrong_month_is_named(get, month):
    assert f"'{month}' is no past month" in words(await get(f"use?month={month}"))
    assert "is no past month" in await get(f"use.csv?month={month}", 400)


async def test_each_page_says_when_there_is_nothing(get):
    said = {
        "": "No GPU agent has reported yet",
        "node?name=a": "No GPU node has that name",
        "teams": "No team has cards",
        "queue": "Nothing waits for a GPU",
        "jobs": "Nothing was evicted",
        "jobs?name=ml/a": "Nothing is on record",
        "idle": "No GPU pod runs",
        "use": "No GPU time is on record",
    }
    assert [page for page, text in said.items() if text not in words(await get(page))] == []


async def test_a_refusal_is_shown_in_its_place(server, get):
    server.put(node("a", card()))
    server.answers["free"] = 403, "you may list pods in no namespace"
    page = await get()
    assert re.search("Cannot show what is free: .*you may list pods in no namespace", words(page))
    assert rows(page) == ["a"]


async def test_old_figures_are_called_old_until_the_server_is_back(server, get):
    server.put(node("a", card()), node("b", card()))
    await get()
    server.fail()
    page = await get()
    assert (rows(page), 'id="stale"' in page) == (["a", "b"], True)
    server.remove("a")
    server.down = False

    async def whole_again():
        return rows(page := await get()) == ["b"] and 'id="stale"' not in page

    await until(whole_again)


async def test_the_map_watches_again_with_no_error_when_its_token_runs_out(
    server, get, monkeypatch
):
    monkeypatch.setattr(node_watch, "OFTEN_S", 3600)  # The pause after an error.
    server.put(node("a", card()))
    await get()
    server.send(WIRE.farewell("Forbidden", "the token has run out"))
    await until(lambda: server.calls["nodes"] == 2)
    assert "run out" not in words(await get())


async def test_the_map_follows_one_watch_and_ends_it_when_nobody_looks(server, get, monkeypatch):
    server.put(node("a", card()))
    await get()
    server.put(node("b", card()))
    server.remove("a")

    async def changed():
        return rows(await get()) == ["b"]

    await until(changed)
    assert server.calls["nodes"] == 1
    monkeypatch.setattr(node_watch, "_UNASKED_S", 0)
    await until(lambda: server.send(WIRE.bookmark(1)) or not server.watches)

"""What `quota`, `queue`, `why`, `plan` and the metrics say of teams."""

from types import SimpleNamespace

import msgspec
import pytest
from aiohttp.test_utils import make_mocked_request
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console

from consumers.api.queue import QueueReads
from consumers.api.why import Why
from consumers.explain.planner import Candidate, Planner
from consumers.explain.queue import QueueReport
from consumers.explain.quota_items import quota_items
from consumers.explain.quotas import beyond_max
from consumers.explain.standings import Standings
from consumers.metrics import Metrics
from consumers.placement.policy import Binpack
from consumers.state.pods import summarize
from consumers.state.refusals import Refusal
from consumers.state.snapshot import ClusterSnapshot
from gpubus.cli.quota import quota
from gpubus.inputs.nodes import GpuSpec
from gpubus.render.grid import Page
from gpubus.render.queue import draw_queue
from gpubus.render.quotas import draw_quotas
from gpubus.render.why import draw_answer
from pipeline.kube.objects import Pod
from pipeline.routing import RoutingSettings
from tests.support.quotas import elastic, kai_queue, team
from tests.support.site import NEVER, Site, job, singles

H100 = GpuSpec(model="NVIDIA H100", memory_mib=81920, reserved_mib=0)
MARK = {"kai.scheduler/preemptibility": "non-preemptible"}


def cards(name, count, user="", model="", labels=None, **options):
    found = singles(name, count, gpu=1, **options)
    notes = {"gpubus.io/user": user, "nvidia.com/use-gputype": model}
    for each in found:
        each["metadata"]["annotations"] = {key: text for key, text in notes.items() if text}
        each["metadata"]["labels"] |= labels or {}
    return found


def site_of(*objects, nodes=(4,)):
    site = Site(*nodes)
    site.apply(*objects)
    return site


def drawn(draw, *arguments, **options):
    draw(page := Page(Console(width=300)), *arguments, **options)
    return [line.text for line in page.text()]


def cells(lines):
    return [" ".join(line.split()) for line in lines if line]


def standings(site):
    return list(filter(None, quota_items(site.scheduler)))


def queue_of(site):
    return [item for _, item in QueueReport(site.view, site.scheduler, site.view.now).items()]


@pytest.fixture
def why():
    async def ask(site, uid):
        pod = site.cluster.pods[uid]

        async def call(method, path, **_):
            return msgspec.json.encode(pod)

        reads = QueueReads(site.view, site.scheduler, lambda: site.view.now)
        asked = Why(site.view, SimpleNamespace(call=call), reads, RoutingSettings())
        answer = await asked.answer(make_mocked_request("GET", f"/?pod={pod.key}"))
        return " ".join(drawn(draw_answer, answer))

    return ask


@pytest.fixture
def organisation():
    window = {"from": "2027-03-04T08:00:00Z", "until": "2027-03-05T08:00:00Z"}
    site = site_of(
        team("research", limit={"*": 7}),
        team("speech", parent="research", guarantee={"H100": 2, "T4": 1}, limit={"h100": 3}),
        team("vision", parent="research", windows=[window | {"guarantee": {"H100": 4}}]),
        team("orphan", parent="gone"),
        nodes=(4, [H100] * 4),
    )
    site.submit(cards("speech/s", 5, model="H100"), cards("web/w", 2, model="T4"))
    site.run(86400, every=86400)
    return site


def test_the_tree_is_drawn_in_cards(organisation):
    lines = drawn(draw_quotas, standings(organisation), None, ["A note."])
    assert cells(lines) == [
        "TEAM MODEL GUARANTEE LIMIT USED SHARE BORROWS WAITING RECENT",
        "orphan all - - 0 0 - 0 0",
        "research all 3 7 3 3 1 2 1.5",
        "H100 2 - 3 3 1",
        "T4 1 - 0 0 -",
        "speech all 3 - 3 3 1 2 1.5",
        "H100 2 3 3 3 1",
        "T4 1 - 0 0 -",
        "vision all - - 0 0 - 0 0",
        "web (no team) all - - 2 2 2 0 1",
        "Team orphan: its parent gone does not exist, so it counts as a root; create that, or correct the name.",
        "vision: a window of 4 H100 opens at 2027-03-04T08:00:00Z, and lasts until 2027-03-05T08:00:00Z.",
        "A note.",
    ]
    assert lines[5].startswith("  speech")


def test_an_open_window_is_in_the_figures(organisation):
    organisation.cluster.advance(1_804_150_000)
    vision = next(item for item in standings(organisation) if item.name == "vision")
    assert (vision.window.open, vision.models["H100"].guarantee) == (True, 4)


def test_siblings_follow_the_order_of_the_items_under_their_parent(organisation):
    lines = drawn(draw_quotas, standings(organisation)[::-1], None)
    names = [line.split()[0] for line in lines if " all " in line]
    assert names == ["web", "research", "vision", "speech", "orphan"]


@pytest.mark.parametrize(
    ("namespace", "column", "names"),
    [
        ("speech", "", "research speech"),
        ("web", "", "web"),
        (None, "borrows", "web research speech orphan vision"),
    ],
)
async def test_the_command_narrows_to_a_branch_and_sorts(organisation, namespace, column, names):
    async def fetch(path, kind):
        sent = msgspec.json.encode(Standings(standings(organisation)))
        return msgspec.json.decode(sent, type=kind)

    async def server():
        return SimpleNamespace(fetch=fetch)

    scope = SimpleNamespace(namespace=namespace)
    viewing = SimpleNamespace(narrowed=lambda: scope, access=SimpleNamespace(server=server))
    report = await quota(viewing, column)
    assert [item.name for item in report.data.items] == names.split()


def test_namespaces_are_rows_with_no_object_at_all():
    site = site_of()
    site.submit(cards("a/a", 4), cards("b/b", 2))
    assert cells(drawn(draw_quotas, standings(site), None))[2:] == [
        "a (no team) all - - 4 - - 0 0",
        "b (no team) all - - 0 - - 2 0",
    ]


def test_queues_that_kai_serves_have_no_use():
    site = site_of(kai_queue("q", quota=-1))
    site.submit(cards("a/a", 1, labels={"kai.scheduler/queue": "q"}))
    assert [(i.name, i.namespaces, i.cards.used) for i in standings(site)] == [("q", ["a"], 1)]
    site.view.quotas.kai_seen(runs=True)
    assert cells(drawn(draw_quotas, standings(site), None))[1] == "q (KAI's) all all - - - - - -"


def test_a_trees_cards_are_not_lent_to_an_elastic_quota():
    site = site_of(team("t", guarantee={"*": 2}), elastic("a", 16), elastic("b", 16))
    site.submit(cards("a/a", 2))
    a, b, t = standings(site)
    assert (a.limits[0].borrowed, b.limits[0].lent, a.cards.share, t.limits) == (
        16384,
        16384,
        2,
        [],
    )


async def test_the_metrics_have_teams_by_parent_and_no_person(organisation):
    organisation.submit(cards("web/x", 1, user="ann"))
    (metrics := Metrics(organisation.view)).quotas.items = standings(organisation)
    text = b"".join([each async for each in metrics.exposition(())]).decode()
    found = {
        (s.name.removeprefix("gpubus_team_"), s.labels.get("model")): s.value
        for family in text_string_to_metric_families(text)
        for s in family.samples
        if (s.labels.get("team"), s.labels.get("parent")) == ("speech", "research")
    }
    wanted = {("guaranteed_gpus", "*"): 3, ("limit_gpus", "H100"): 3, ("borrowed_gpus", "*"): 1}
    assert wanted.items() <= found.items()
    assert (found["waiting_pods", None], round(found["recent_gpus", None], 1)) == (2, 1.5)
    assert '"ann"' not in text
    assert "gpubus_quota_pods{" not in text


def test_a_sweep_is_one_row_and_one_item_a_job():
    site = site_of()
    site.submit(cards("ml/s", 204, user="ann"), cards("ml/b", 1, user="bob"))
    items = queue_of(site)
    assert [(i.team, i.user) for i in items] == [("ml", "bob")] + [("ml", "ann")] * 200
    _, bob, sweep, _ = cells(drawn(draw_queue, items, None, 0))
    assert bob.startswith("ml/b0 1 ")
    assert " and 199 more by ann 2-201 " in sweep
    assert len(drawn(draw_queue, items, None, 0, unfold=True)) == 202


@pytest.mark.parametrize(
    ("objects", "parties"),
    [
        ([], [("a", ""), ("b", "")]),
        ([], [("a", "ann"), ("a", "bob"), ("b", "")]),
        ([team("a", guarantee={"*": 2}, weight=0), team("b", weight=0)], [("a", ""), ("b", "")]),
    ],
)
def test_the_numbers_are_the_order_in_which_jobs_then_start(objects, parties):
    site = site_of(*objects, nodes=(8,))
    site.submit(job("z/hog", gpu=8))
    site.submit(*(cards(f"{ns}/{ns}{user}", 8, user=user, spec=NEVER) for ns, user in parties))
    forecast = {item.name for item in queue_of(site)[:8]}
    site.end("hog")
    assert forecast == {pod.name for pod in site.view.pods.values() if pod.node}


TURNS = {
    "a team's use": (
        [], {"name": "b/y"},
        "the namespace b has used less of late than the namespace a: 0 against 2 card(s) on average, and 0 against 4 now",
    ),
    "a person's use": ([], {"name": "a/y", "user": "bob"}, "bob has used less of late than ann: 0 against 2 card(s)"),
    "priority": ([], {"name": "a/y", "priority": 5}, "a priority of 5 is above 0"),
    "a guarantee": ([team("b", guarantee={"T4": 1})], {"name": "b/y"}, "the Team b stays within its guarantee with that job"),
    "a share": (
        [team("a"), team("b")], {"name": "b/y"},
        "the Team b stays within its share with that job: it uses 0 card(s) of a share of 1, and the Team a uses 4 card(s) of a share of 3",
    ),
}  # fmt: skip


@pytest.mark.parametrize(("objects", "rival", "reason"), TURNS.values(), ids=list(TURNS))
async def test_why_says_whose_turn_it_is(why, objects, rival, reason):
    site = site_of(*objects)
    site.submit(cards("a/r", 4, user="ann"))
    site.run(86400, every=86400)
    site.submit(cards("a/x", 1, user="ann"), cards(count=1, spec=NEVER, **rival))
    assert f"It is the turn of {rival['name']}0, as {reason}" in await why(site, "x0")
    assert f"It goes before a/x0, as {reason}" in await why(site, "y0")


async def test_why_gives_no_equal_figures_for_a_difference(why):
    site = site_of()
    site.submit(cards("a/r", 4), cards("a/x", 1), cards("b/y", 1, spec=NEVER))
    assert "b holds less than the namespace a now: 0 against 4 card(s)." in await why(site, "x0")
    site.submit(job("c/next", gpu=4, priority=9))
    site.run(5)
    site.end(*(uid for uid in site.view.unbound if uid.startswith("r")))
    assert "a little less of late than the namespace a, by under" in await why(site, "x0")


@pytest.mark.parametrize(("hours", "told"), [(5, True), (1, False)])
async def test_why_says_that_a_share_takes_old_pods_only_after_two_days(why, hours, told):
    site = site_of(team("a"), team("b"))
    site.submit(cards("a/r", 4))
    site.run(hours * 3600, every=3600)
    site.submit(cards("b/y", 1))
    text = (
        "over 4 hours. A share takes those only for a job that has waited 48 hours, which is in 48"
    )
    assert (text in await why(site, "y0")) == told


async def test_why_does_not_claim_less_use_for_a_job_that_is_ahead_for_its_wait(why):
    site = site_of(nodes=(8, 7))
    site.submit(job("a/r", gpu=8), job("b/s", gpu=7), job("a/big", gpu=8))
    site.run(3600, every=3600)
    site.submit(cards("b/y", 1))
    assert "turn of a/big, as that job has waited long, and so counts" in await why(site, "y0")


async def test_why_names_the_limit_of_a_model_or_of_an_ancestor(why, organisation):
    text = await why(organisation, "s4")
    assert (
        "Of the 3 h100 that the Team speech allows, 3 are used, and it needs at least 1. Raise"
        in text
    )
    assert "beyond the guarantee of the Team speech, which uses 3 of 2 H100, 0 of 1 T4" in text
    organisation.apply(team("research", limit={"*": 3}))
    organisation.submit(cards("vision/v", 1, spec=NEVER))
    assert "3 card(s) that the Team research allows, 3 are used" in await why(organisation, "v0")


async def test_why_says_that_a_mark_needs_a_guarantee(why):
    site = site_of(team("a", guarantee={"T4": 1}))
    site.submit(cards("a/a", 2, labels=MARK), cards("b/b", 1, labels=MARK))
    text = await why(site, "a1")
    assert "Those of the Team a use 1 of 1 T4" in text
    assert "without its do-not-evict mark" in text
    assert "There is none for the namespace b" in await why(site, "b0")


@pytest.mark.parametrize(
    ("pod", "warning"),
    [
        (job("a/x", gpu=3), None),
        (job("a/x", gpu=4), "at least 4 card(s), and the Team top allows 3 card(s) in all"),
        (cards("a/x", 1, model="H100"), "the Team a allows 0.5 H100 in all"),
        (cards("a/x", 1, labels=MARK), None),
        (cards("b/x", 1, labels=MARK), "the namespace b has too small a one, or none"),
    ],
)
def test_the_webhook_warns_only_of_what_can_never_start(pod, warning):
    own = team("a", parent="top", guarantee={"T4": 1}, limit={"H100": 0.5})
    site = site_of(team("top", limit={"*": 3}), own, nodes=(4, [H100] * 4))
    summary = summarize(msgspec.convert(pod[0], Pod), "GiB")
    found = beyond_max(site.scheduler.evaluation.quota_cost, summary)
    assert [warning in text for text in found] == [True] * bool(warning)


async def test_why_says_when_young_victims_are_old_enough(why):
    site = site_of(team("a", minRuntime="30m"), team("b", guarantee={"*": 2}))
    site.submit(cards("a/a", 4), cards("b/b", 1))
    site.run(600, every=600)
    text = await why(site, "b0")
    assert "4 pod(s) that it could evict are younger" in text
    assert "a/a0, is old enough in 20 minute(s)" in text


async def test_why_names_marked_pods_only_to_one_that_outranks_them(why):
    site = site_of()
    site.submit(cards("a/a", 4, labels=MARK), cards("b/high", 1, priority=9), cards("b/low", 1))
    assert "are marked not to be evicted, such as a/a0" in await why(site, "high0")
    assert "marked" not in await why(site, "low0")


async def test_why_names_a_pod_that_is_stuck_in_terminating(why):
    site = site_of(team("a", limit={"*": 4}))
    site.submit(job("a/old", gpu=4), cards("a/new", 1))
    site.cluster.delete("old")
    assert "stuck" not in await why(site, "new0")
    site.run(120, every=60)
    text = await why(site, "new0")
    assert "a/old is stuck in Terminating, and keeps its cards on a. It no longer counts" in text
    assert "Delete the stuck pod a/old by force" in text


@pytest.mark.parametrize(
    ("objects", "helps"), [([], True), ([team("b", guarantee={"*": 4})], False)]
)
async def test_a_priority_is_advised_only_where_it_would_help(why, objects, helps):
    site = site_of(*objects)
    site.submit(cards("a/r", 2), job("b/big", gpu=4, priority=5, spec=NEVER), cards("a/x", 1))
    assert ("a priority above 5" in await why(site, "x0")) == helps


def test_a_plan_keeps_to_the_limits_of_a_tree_and_tells_queues_apart():
    site = site_of(kai_queue("top", limit=1), kai_queue("q", parentQueue="top"), kai_queue("r"))
    pods = [
        *cards("a/q", 2, labels={"kai.scheduler/queue": "q"}),
        *cards("a/r", 1, labels={"kai.scheduler/queue": "r"}),
    ]
    given = [Candidate(summarize(msgspec.convert(pod, Pod), "GiB")) for pod in pods]
    view = site.view
    traits = {"a": view.kube_node("a").traits}
    planner = Planner(ClusterSnapshot.of(view), traits, Binpack(), quotas=view.quotas.copy())
    assert [pod.reasons for pod in planner.plan(given, ()).pods] == [{}, {Refusal.QUOTA: 1}, {}]

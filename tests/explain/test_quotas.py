"""What `quota`, `queue`, `why` and `plan` say of quotas."""

import json
from types import SimpleNamespace

from aiohttp.test_utils import make_mocked_request

from consumers.api.queue import QueueReads
from consumers.api.why import Why
from consumers.explain.planner import Candidate, Planner
from consumers.explain.queue import QueueReport
from consumers.explain.quota_items import quota_items
from consumers.explain.quotas import quota_sentences
from consumers.placement.policy import Binpack
from consumers.state.refusals import Refusal
from consumers.state.snapshot import ClusterSnapshot
from gpubus.render.grid import Page, text_console
from gpubus.render.quotas import draw_quotas
from gpubus.render.why import draw_answer
from pipeline.routing import RoutingSettings
from pipeline.teams import Payer
from tests.scheduler.test_quota import shares, teams
from tests.support.quotas import capped, elastic


def queue_of(rig):
    report = QueueReport(rig.world.view, rig.world.scheduler, rig.world.now)
    return [(item.name, item.state, item.reason) for _, item in report.items()]


def test_the_table_and_the_sentences_have_the_figures():
    rig = teams(elastic("a", 8, 12), elastic("b", 8))
    rig.submit(*shares("a1 a2", 6), *shares("a3", 1))
    a, b = filter(None, quota_items(rig.world.scheduler))
    assert (a.limits[0].used, a.limits[0].borrowed, b.limits[0].lent) == (12288, 4096, 4096)
    assert (a.waiting_pods, a.stopped_pods, b.waiting_pods) == (1, 1, 0)
    assert queue_of(rig) == [("a3", "stopped", Refusal.QUOTA)]
    pod = rig.world.view.pods["uid-a3"]
    assert quota_sentences(rig.world.scheduler.evaluation.quota_cost, [pod])[0] == (
        "Of the 12288 MiB that the ElasticQuota a/team allows, 12288 are used, and it needs at "
        "least 1024. Raise it, or wait for one of its pods to end."
    )


def test_a_large_quota_is_told_in_gib():
    rig = teams(elastic("a", 1000, 2000), elastic("b", 8))
    rig.submit(*shares("a1", 6))
    pod = rig.world.offer(*shares("a2", 1))
    assert quota_sentences(rig.world.scheduler.evaluation.quota_cost, [pod]) == [
        "Of the 2000 GiB that the ElasticQuota a/team allows, 6144 MiB are used, and it needs at "
        "least 1024 MiB.",
        "It is within the guarantee of the ElasticQuota a/team, which uses 6144 MiB of 1000 GiB.",
    ]


async def test_a_budget_that_blocks_a_guarantee_is_named():
    rig = teams(elastic("default", 0), elastic("b", 16))
    (borrower,) = shares("a1", 16, namespace="default")
    borrower["metadata"]["labels"] = {"app": "web"}
    rig.budget("web", 0, namespace=borrower["metadata"]["namespace"])
    rig.submit(borrower, *shares("b1", 8))
    assert await rig.settle() == []
    assert "disruption budget" in queue_of(rig)[0][2]
    assert [item.blocked_pods for item in quota_items(rig.world.scheduler) if item] == [1, 0]
    rig.budget("web", 1)
    assert await rig.settle(9) == ["a1"]


def test_a_plan_spends_its_own_copy_of_the_quota():
    rig = teams(capped("a", mem="10Gi"))
    view = rig.world.view
    pods = [Candidate(rig.world.offer(each)) for each in shares("a1 a2 b1", 6)]
    traits = {"n0": view.kube_node("n0").traits}
    planner = Planner(ClusterSnapshot.of(view), traits, Binpack(), quotas=view.quotas.copy())
    assert [pod.reasons for pod in planner.plan(pods, ()).pods] == [{}, {Refusal.QUOTA: 1}, {}]
    assert not view.quotas.seat(Payer("a")).accounts[-1].used


async def test_why_blames_the_quota_and_the_table_is_drawn(capsys):
    rig = teams(capped("a", mem=10000))
    rig.submit(*shares("a1", 8), *shares("a2", 4))
    view, manifest = rig.world.view, rig.world.manifests["a2"]
    manifest["metadata"]["uid"] = "uid-a2"
    nodes = {"metadata": {}, "items": [{"metadata": {"name": "n0"}}]}

    async def call(method, path, **_):
        return json.dumps(nodes if path.endswith("nodes") else manifest).encode()

    why = Why(
        view, SimpleNamespace(call=call), QueueReads(view, rig.world.scheduler), RoutingSettings()
    )
    answer = await why.answer(make_mocked_request("GET", "/?pod=a/a2"))
    page = Page(text_console())
    draw_answer(page, answer)
    draw_quotas(page, list(filter(None, quota_items(rig.world.scheduler))), None)
    page.print()
    text = " ".join(capsys.readouterr().out.split())
    assert answer.state == "over-quota"
    assert "8192 are used, and it needs at least 4096" in text
    assert "a/cap MiB - 10000 8192 - - 1 1" in text

"""A backlog behind the scheduling gate: who is gated, told, nominated and released."""

from unittest.mock import patch

import msgspec
import pytest

from consumers.api.models import pod_item
from consumers.placement.policies import make_policy
from consumers.scheduler.actions import Tell, Wake
from consumers.scheduler.placer import Placer
from consumers.scheduler.scheduler import Scheduler
from consumers.state.pods import IN_QUEUE
from consumers.state.refusals import Refusal
from gpubus.inputs.nodes import GpuSpec, NodeSpec
from gpubus.replay.cluster import Cluster
from pipeline.kube.objects import QUEUE_GATE
from pipeline.request import DEFAULT_POLICY
from tests.support.quotas import capped, elastic
from tests.support.site import DATA, HOST, NEVER, Site, job, singles, spread

THEIRS = {"schedulingGates": [{"name": "kueue.x-k8s.io/admission"}]}
SOFT = {"weight": 1, "preference": {"matchExpressions": [{"key": HOST, "operator": "Exists"}]}}
PREFERS = {"affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [SOFT]}}}  # fmt: skip
SOFT_SPREAD = {"topologySpreadConstraints": [{"maxSkew": 1, "topologyKey": HOST, "whenUnsatisfiable": "ScheduleAnyway"}]}  # fmt: skip


class Gated(Site):
    """Full nodes, and one pod that can never start, so that every later pod is gated."""

    def __init__(self, *widths, **settings):
        super().__init__(*widths, **{"gate_over": 1} | settings)
        self.actions, perform = [], self.cluster._perform
        self.cluster._perform = lambda action: (self.actions.append(action), perform(action))[1]
        for name, width in zip("abcdef", widths, strict=False):
            self.submit(singles(name, width, gpu=1, on=name))
        self.run(3)
        self.submit(job("stuck", gpu=1, on="nowhere"))
        self.actions.clear()

    def gates(self, name):
        return [gate.name for gate in self.cluster.pods[name].spec.scheduling_gates]

    def gated(self):
        return sorted(name for name in self.cluster.pods if QUEUE_GATE in self.gates(name))

    def told(self, name):
        (condition,) = self.cluster.pods[name].status.conditions
        assert condition.message.startswith(IN_QUEUE)
        return condition.reason, condition.message.removeprefix(IN_QUEUE)

    def wakes(self):
        return [(each.uid, each.nominee) for each in self.actions if isinstance(each, Wake)]

    def never_offer(self, app):
        """kube-scheduler refuses it everywhere, for a reason that gpubus cannot see."""
        passing = self.cluster.stock.passing
        self.cluster.stock.passing = lambda pod: [] if pod.labels["app"] == app else passing(pod)


def test_pods_are_gated_only_once_several_wait():
    site = Site(1, gate_over=3)
    for manifest in singles("w", 6, gpu=1):
        site.apply(manifest)
        site.run(3)
    assert [n for n, pod in site.cluster.pods.items() if pod.behind_gate] == ["w4", "w5"]


@pytest.mark.parametrize(("nodes", "gated"), [(100, []), (101, ["large"])])
def test_on_many_nodes_even_the_first_pod_without_room_is_gated(nodes, gated):
    card = GpuSpec(model="Tesla T4", memory_mib=16384)
    specs = [NodeSpec(name=f"n{number}", gpus=(card,)) for number in range(nodes)]
    cluster = Cluster(specs, make_policy(DEFAULT_POLICY), gate_over=8)
    for manifest in (*job("small", gpu=1), *job("large", gpu=2)):
        cluster.apply(manifest)
    assert [name for name, pod in cluster.pods.items() if pod.behind_gate] == gated


def test_a_burst_is_gated_before_the_watch_shows_any_of_it():
    site, manifest = Site(1, gate_over=3), Site(1).cluster
    manifest.apply(job("w", gpu=1)[0])
    closes = [site.scheduler.gate.closes_on(manifest.pods["w"], at) for at in (0, 0, 0, 0, 1, 9)]
    assert closes == [False, False, False, True, True, False]


def test_a_burst_is_gated_only_from_where_the_room_may_run_out_but_a_gang_at_once():
    site = Site(8, gate_over=2)
    site.apply(*singles("w", 3, gpu=2), *job("g", 2, gpu=1), *singles("late", 2, gpu=2))
    gated = [name for name, pod in site.cluster.pods.items() if pod.behind_gate]
    assert gated == ["g0", "g1", "late0", "late1"]


def test_a_gated_burst_that_fits_starts_whole_with_no_notice():
    site = Gated(8, 8)
    site.end(*(f"{node}{n}" for node in "ab" for n in range(8)))
    site.apply(*singles("w", 10, gpu=1), *job("g", 6, gpu=1))
    assert len(site.gated()) == 16
    assert len(site.cluster.settle()) == 16
    site.run(5)
    assert not [each for each in site.actions if isinstance(each, Tell)]


def test_a_freed_card_costs_one_filter_call_and_goes_to_the_next():
    site = Gated(1, 1)
    site.submit(singles("w", 40, gpu=1), job("urgent", gpu=1, priority=5, spec=NEVER))
    with patch.object(Placer, "filter", autospec=True, side_effect=Placer.filter) as calls:
        site.end("b0")
        site.end("a0")
    assert [(c.args[1].name, c.args[2]) for c in calls.call_args_list] == [("urgent", ["b"]), ("w0", ["a"])]  # fmt: skip
    assert (site.nodes_of("urgent"), site.nodes_of("w"), len(site.gated())) == ("b", "a", 39)


@pytest.mark.parametrize("spec", [PREFERS, SOFT_SPREAD, spread("w")])
def test_a_pod_whose_node_needs_scores_is_released_with_no_nominee(spec):
    site = Gated(1, 1)
    site.submit(job("w", gpu=1, spec=spec))
    site.end("b0")
    assert (site.wakes(), site.nodes_of("w")) == ([("w", "")], "b")


def test_no_node_with_anothers_soft_taint_is_nominated():
    site = Gated(1, 1)
    node = msgspec.to_builtins(site.cluster.nodes["b"].manifest())
    node["spec"]["taints"] = [{"key": "slow", "effect": "PreferNoSchedule"}]
    site.apply(node | {"kind": "Node"})
    site.submit(singles("w", 2, gpu=1))
    site.end("b0")
    site.end("a0")
    assert site.wakes() == [("w0", ""), ("w1", "a")]


def test_no_node_is_nominated_where_the_shortlist_does_not_apply():
    site = Gated(1, 1, shortlist_over=2)
    site.submit(job("w", gpu=1))
    site.end("b0")
    assert (site.wakes(), site.nodes_of("w")) == ([("w", "")], "b")


def test_anothers_gate_stays_and_its_pod_takes_no_turn():
    site = Gated(1)
    site.submit(held := job("held", gpu=1, spec=THEIRS), job("w", gpu=1))
    site.end("a0")
    assert (site.nodes_of("w"), site.gates("held")) == ("a", ["kueue.x-k8s.io/admission", QUEUE_GATE])  # fmt: skip
    site.submit([held[0] | {"spec": held[0]["spec"] | {"schedulingGates": []}}])
    site.end("w")
    assert site.nodes_of("held") == "a"


def test_anothers_nomination_is_left_alone():
    site = Gated(1)
    (theirs,) = job("theirs", gpu=1, spec={"schedulerName": "volcano"})
    site.cluster._gates = lambda pod: False
    site.cluster._attempt = lambda uid: ""
    site.apply(theirs | {"status": {"nominatedNodeName": "a"}})
    site.scheduler.placer.filter(site.view.unbound["theirs"], ["a"], now=site.view.now)
    site.run(3)
    assert site.cluster.pods["theirs"].status.nominated_node_name == "a"


def test_each_gated_pod_is_told_why_and_marked_only_if_a_node_would_help():
    site = Gated(1, 1)
    site.apply(elastic("team", least=0, most=0))
    site.submit(job("w", gpu=1), job("team/q", gpu=1), job("g", 3, gpu=1)[:2], job("h", 2, gpu=1))
    site.submit(job("lost", gpu=1, on="nowhere"))
    assert {name: site.told(name) for name in ("w", "q", "g0", "h0", "lost")} == {
        "w": ("Unschedulable", Refusal.NO_WHOLE_CARD),
        "q": ("SchedulingGated", Refusal.QUOTA),
        "g0": ("SchedulingGated", Refusal.GANG_INCOMPLETE),
        "h0": ("Unschedulable", Refusal.GANG_ROOM),
        "lost": ("Unschedulable", Refusal.SELECTOR),
    }


def test_the_reason_is_that_of_the_nodes_that_the_pod_accepts():
    site = Gated(1, 1, 1)
    site.end("a0")
    site.submit(job("hog", needs={"cpu": 60}, on="a"))
    site.submit(job("w", gpu=1, needs={"cpu": 10}, on="a"))
    assert site.told("w") == ("Unschedulable", Refusal.CPU)


def test_the_mark_follows_at_once_when_a_gang_is_complete_or_a_quota_is_raised():
    site = Gated(1)
    site.apply(elastic("team", least=0, most=0))
    *first, last = job("g", 3, gpu=1)
    site.submit(first, job("team/q", gpu=1, priority=-1))
    site.run(1000, every=10)
    site.apply(last, elastic("team", least=10**6))
    site.run(2)
    assert [site.told(name)[0] for name in ("g0", "g1", "q")] == ["Unschedulable"] * 3


def test_the_mark_follows_when_a_teams_own_pod_ends_and_another_takes_its_card():
    site = Gated(1)
    site.apply(capped("team", mem=16384))
    site.end("a0")
    site.submit(job("team/first", gpu=1), job("other", gpu=1), job("team/q", gpu=1))
    site.run(1000, every=10)
    assert site.told("q") == ("SchedulingGated", Refusal.QUOTA)
    site.end("first")
    site.run(2)
    assert (site.nodes_of("other"), site.told("q")[0]) == ("a", "Unschedulable")


def test_a_reason_is_written_once():
    site = Gated(1)
    site.submit(singles("w", 3, gpu=1))
    site.run(2000, every=10)
    assert sorted(each.uid for each in site.actions) == ["w0", "w1", "w2"]


def test_a_notice_is_news_to_watchers_but_does_not_regroup_a_gang():
    site = Gated(1)
    site.apply(*job("g", 3, gpu=1))
    site.cluster.settle()
    before = site.scheduler.queue.jobs["default/g"]
    with site.view.followed() as changes:
        site.run(2)
    assert (changes.pods, site.scheduler.queue.jobs["default/g"]) == ({"g0", "g1", "g2"}, before)


def test_a_standby_gives_the_leaders_reason_and_keeps_nothing_of_pods_that_are_gone():
    site = Gated(1, 1)
    standby = Scheduler(site.view, make_policy(DEFAULT_POLICY), site.cluster.settings)
    site.submit(job("w", gpu=1))
    site.scheduler.stand_by()
    assert pod_item(site.view, site.view.unbound["w"]).reason == Refusal.NO_WHOLE_CARD
    site.cluster._perform(Wake("w", "default/w", gated=True, nominee="a"))
    standby.tend()
    assert list(standby.queue.due) == ["w"]
    site.cluster.end("w")
    standby.tend()
    assert not standby.queue.due


def test_a_new_leader_releases_the_backlog_in_order():
    site = Gated(1, 1)
    site.submit(job("first", gpu=1), job("g", 2, gpu=1), job("last", gpu=1))
    site.scheduler.stand_by()
    site.cluster.end("a0")
    site.scheduler.take_over()
    site.run(1)
    assert (site.nodes_of("first"), site.gated()) == ("a", ["g0", "g1", "last"])
    site.end("first")
    assert (site.nodes_of("last"), site.gated()) == ("a", ["g0", "g1"])
    site.end("last", "b0")
    assert site.nodes_of("g") == "ab"


def test_a_nominee_that_a_lost_leader_left_does_not_jump_the_queue():
    site = Gated(1, 1)
    site.submit(job("urgent", gpu=1, priority=5, spec=NEVER), job("w", gpu=1))
    site.cluster.end("a0")
    site.cluster._perform(Wake("w", "default/w", gated=True, nominee="a"))
    site.run(1)
    assert (site.nodes_of("urgent"), site.cluster.pods["w"].status.nominated_node_name) == ("a", "")


def test_a_gated_pod_preempts_only_after_kube_scheduler_has_tried_it():
    site = Gated(1, 1)
    site.never_offer("refused")
    site.submit(job("refused", gpu=1, priority=5))
    site.run(5)
    assert (site.evicted, site.gated()) == ([], [])
    site.submit(job("g", 2, gpu=1, priority=5))
    site.run(3)
    assert (sorted(site.evicted), site.nodes_of("g")) == (["a0", "b0"], "ab")


def test_a_gated_pod_evicts_one_without_gpus():
    site = Gated(1)
    site.end("a0")
    site.submit(job("hog", needs={"cpu": 60}), job("w", gpu=1, priority=5, needs={"cpu": 10}))
    site.run(3)
    assert (site.evicted, site.nodes_of("w")) == (["hog"], "a")


def test_a_turn_that_kube_scheduler_refuses_passes_on_at_once():
    site = Gated(1, 1)
    site.never_offer("refused")
    site.submit(job("refused", gpu=1), job("w", gpu=1))
    site.end("a0")
    assert site.nodes_of("w") == "a"


def test_room_is_not_kept_for_a_gated_pod_that_only_kube_scheduler_refuses():
    site = Gated(2)
    site.never_offer("refused")
    site.submit(job("refused", gpu=2, priority=5, spec=NEVER), job("w", gpu=1))
    site.end("a0")
    site.run(2)
    assert site.nodes_of("w") == "a"


def test_nor_does_such_a_pod_keep_a_share_from_evicting():
    site = Gated(1)
    site.never_offer("refused")
    site.submit(job("refused", gpu=1, priority=9, spec=NEVER), job("w", mem=4000, priority=5))
    site.run(10)
    assert (site.evicted, site.nodes_of("w")) == (["a0"], "a")


def test_nor_does_it_keep_its_teams_quota_from_being_lent():
    site = Gated(2)
    site.never_offer("refused")
    site.apply(elastic("team", least=32), elastic("default", least=0))
    site.submit(job("team/refused", gpu=2, spec=NEVER), job("w", gpu=1))
    site.cluster.end("a0")
    site.stubborn.add("a1")
    site.run(5)
    assert site.nodes_of("w") == "a"


@pytest.mark.parametrize("gate_over", [0, 1, 8])
@pytest.mark.parametrize("kinds", [2, 12, 100])
def test_jobs_evict_in_the_queues_order_whoever_of_them_is_gated(gate_over, kinds):
    site = Site(4, gate_over=gate_over)
    site.submit(singles("low", 4, gpu=1))
    site.run(5)
    count = max(12, kinds)
    for number in range(count):
        needs = {"cpu": f"{1000 + (number * kinds // count if kinds > 2 else number >= 8)}m"}
        site.apply(*job(f"w{number:03}", gpu=1, priority=5, needs=needs))
    site.run(10)
    running = sorted(name for name, pod in site.cluster.pods.items() if pod.spec.node_name)
    assert running == ["w000", "w001", "w002", "w003"]


def test_a_gang_may_lose_a_member_between_two_slices_of_a_pass():
    site = Gated(1, 1, 1)
    site.apply(*(job(f"w{n}", gpu=1, on="c", needs={"cpu": f"{1000 + n}m"})[0] for n in range(32)))
    site.submit(job("g", 3, gpu=1, labels={"pod-group.scheduling.sigs.k8s.io/min-available": "2"}))
    site.cluster.end("a0")
    site.cluster.end("b0")
    site.scheduler.step(site.view.now)
    assert site.scheduler.busy
    site.end("g1")
    assert site.nodes_of("g") == "ab"


def test_one_pod_is_tried_for_all_like_ones_that_hold_room():
    site = Gated(2)
    site.submit(singles("big", 5, gpu=2, priority=5, spec=NEVER), job("w", gpu=1))
    site.end("a0")
    site.run(60)
    assert (len(site.wakes()), site.nodes_of("w")) == (1, "")


def test_pods_that_only_kube_scheduler_can_judge_are_not_gated():
    site = Gated(1)
    claims = {"resourceClaims": [{"name": "nic", "resourceClaimName": "nic"}]}
    site.apply(*job("dra", gpu=1, spec=claims), *job("unbound-volume", gpu=1, spec=DATA))
    site.apply(*job("unknown", gpu=1, needs={"example.com/nic": 1}))
    site.volume_on("a")
    site.apply(*job("bound-volume", gpu=1, spec=DATA))
    assert site.gated() == ["bound-volume"]


def test_a_pod_is_released_if_no_node_that_it_accepts_counts_one_of_its_resources():
    site = Gated(1, 1)
    site.give("a", {"example.com/nic": "1"})
    site.submit(*(job(node * 2, gpu=1, needs={"example.com/nic": 1}, on=node) for node in "ab"))
    site.run(1)
    assert site.gated() == ["aa"]


def test_our_gate_is_removed_from_a_pod_that_is_none_of_ours():
    site = Gated(1)
    site.submit(job("copied", spec={"schedulingGates": [{"name": QUEUE_GATE}]}))
    assert (site.gated(), site.nodes_of("copied")) == ([], "a")

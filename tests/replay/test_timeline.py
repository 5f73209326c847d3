"""Evictions in a replay, and what holds for any trace."""

import random
from collections import Counter

import msgspec
import pytest

from consumers.placement.policies import make_policy
from gpubus.inputs.jobs import load_jobs
from gpubus.inputs.nodes import load_nodes
from gpubus.replay.cluster import Cluster
from gpubus.replay.timeline import Checkpoints, Timeline
from gpubus.replay.waits import summarize


@pytest.fixture
def timeline(tmp_path):
    def make(rows, nodes=2, policy="binpack", **options):
        table = [f"n{number},96000,524288,8,A10" for number in range(nodes)]
        (tmp_path / "n.csv").write_text("\n".join(["sn,cpu_milli,memory_mib,gpu,model", *table]))
        header = "job,submit_s,duration_s,pods,gpus_per_pod,gpu_milli"
        (tmp_path / "j.csv").write_text("\n".join([header, *rows]))
        cluster = Cluster(load_nodes(tmp_path / "n.csv"), make_policy(policy))
        return Timeline(cluster, load_jobs(tmp_path / "j.csv"), **options)

    return make


def evict_for_urgent(timeline):
    waiting = [timeline.by_uid[uid].job.name for uid in timeline.cluster.view.unbound]
    victims = list(timeline.by_uid.keys() - timeline.cluster.view.unbound.keys())
    for uid in list(timeline.cluster.view.unbound) if "urgent" in waiting else ():
        timeline.cluster.pods[uid].spec.priority = 1  # Or its victim would be ahead of it.
        timeline.cluster.apply(msgspec.to_builtins(timeline.cluster.pods[uid]) | {"kind": "Pod"})
    for uid in victims if "urgent" in waiting else ():
        timeline.evict(uid)
    return "urgent" in waiting


EVICTIONS = {
    "without checkpoints it starts from nothing": (None, 12700, 20),
    "it goes on from its last checkpoint": (Checkpoints(1800), 9100, 4),
    "loading one is lost time too": (Checkpoints(1800, 900), 10000, 8),
}


@pytest.mark.parametrize(("saving", "end_s", "lost"), EVICTIONS.values(), ids=list(EVICTIONS))
def test_an_evicted_gang_runs_again(timeline, saving, end_s, lost):
    rows = ["gang,100,7200,2,8,1000", "urgent,4600,900,1,1,1000"]
    gang, urgent = played = timeline(
        rows, checkpoints=saving, controllers=[evict_for_urgent]
    ).play()
    assert [(run.start_s, run.end_s) for run in gang.runs] == [(100, 4600), (5500, end_s)]
    assert [(run.start_s, run.end_s) for run in urgent.runs] == [(4600, 5500)]
    summary = summarize("", played, 16)
    assert (summary.evictions, summary.lost_gpu_hours) == (1, lost)
    assert summary.waits.longest_hours == round((end_s - 7300) / 3600, 4)
    assert summary.allocated_percent == (80 if saving else 0)


@pytest.mark.parametrize("policy", ["priced", "spread"])
def test_in_a_crowded_cluster_every_job_runs_and_no_card_is_overbooked(timeline, policy):
    dice = random.Random(1)
    shapes = ["1,1,300", "1,1,1000", "1,1,1000", "1,2,1000", "1,8,1000", "2,8,1000", "3,2,500"]
    rows = [f"j{n},{200 * n},{dice.randrange(9000)},{dice.choice(shapes)}" for n in range(120)]
    played = timeline(rows, nodes=3, policy=policy).play()
    changes, starts = [], {}
    for history in played:
        (run,), job = history.runs, history.job
        assert (len(run.placements), run.end_s - run.start_s) == (job.pods, job.duration_s)
        starts.setdefault((job.pods, job.gpus), []).append(run.start_s)
        cards = [(each.node, card) for each in run.placements for card in each.cards]
        part = round(100 * job.gpus / len(cards))
        changes += [(run.start_s, part, card) for card in cards]
        changes += [(run.end_s, -part, card) for card in cards]
    loads = Counter()
    for _, part, card in sorted(changes):
        loads[card] += part
        assert loads[card] <= 100
    assert all(times == sorted(times) for times in starts.values()), "like jobs go by age"
    assert summarize(policy, played, 24).big_waits.mean_hours > 1

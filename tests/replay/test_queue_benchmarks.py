"""The yardsticks of the queue's benchmarks, on cases small enough to work out by hand."""

import pytest

from benchmarks.baselines import BestFit
from benchmarks.churn import measure, measure_waiting
from benchmarks.oldest_first import play_oldest_first
from benchmarks.queue_shares import WithoutQueue
from benchmarks.queue_waits import nodes_for
from benchmarks.retrying import Retrying
from consumers.placement.policy import Binpack
from gpubus.inputs.jobs import load_jobs
from gpubus.replay.cluster import Cluster
from gpubus.replay.timeline import Timeline
from gpubus.replay.workload import in_file_order
from tests.replay.test_baselines import node, share


@pytest.fixture
def jobs(tmp_path):
    def read(*rows):
        lines = [f"{number},{row}" for number, row in enumerate(rows)]
        header = "job,submit_s,duration_s,pods,gpus_per_pod"
        (tmp_path / "jobs.csv").write_text("\n".join([header, *lines]))
        return load_jobs(tmp_path / "jobs.csv")

    return read


def starts(histories):
    return [history.runs[0].start_s for history in histories]


def test_half_a_gang_keeps_its_cards_and_a_small_pod_passes_it(jobs):
    trace = jobs("1,99,1,1", "2,10,2,2", "3,5,1,1", "4,5,1,2")
    assert starts(play_oldest_first(trace, nodes=2, width=2)) == [1, 100, 3, 110]


def test_without_a_queue_small_pods_starve_a_large_one(jobs):
    trace = jobs("1,99,1,1", "2,10,1,2", "50,100,1,1", "120,100,1,1", "130,10,1,1")
    found = {
        kind: starts(Timeline(kind([node("a", 2)], Binpack(), reserve_after_s=5), trace).play())
        for kind in (WithoutQueue, Cluster)
    }
    assert found == {WithoutQueue: [1, 220, 50, 120, 150], Cluster: [1, 100, 110, 120, 210]}


def test_the_cluster_is_sized_by_the_work_within_the_window(jobs):
    assert len(nodes_for(jobs("0,500,2,8", "50,50,2,8", "100,9,1,1"), 50)) == 6


def test_a_baseline_gives_freed_room_to_the_oldest_that_fits():
    cluster = Retrying(BestFit([node("a", 1)]))
    for name, percent in enumerate((50, 40, 90, 55, 30, 20)):
        cluster.submit(str(name), "default", share(percent))
    first, _ = cluster.settle()
    cluster.end("4")
    cluster.remove(first)
    assert [placement.uid for placement in cluster.settle()] == ["3"]


@pytest.mark.parametrize("policy", ["BestFit", "binpack"])
def test_waiting_changes_churn_only_where_pods_are_refused(policy):
    pods = in_file_order([node("a", 4), node("b", 4)], [share(30), share(50)])
    assert measure_waiting(pods, policy, 30, 1) == pytest.approx(measure(pods, policy, 30, 1))
    assert measure_waiting(pods, policy, 120, 1)[0] > measure(pods, policy, 120, 1)[0]

"""`gpubus replay`, as an operator runs it."""

import csv
import json

import pytest
import yaml
from typer.testing import CliRunner

from gpubus.cli.main import app
from pipeline.errors import UsageError
from tests.support.manifests import container, pod

NODES = """
nodes:
  - {name: a, cpu: 8, memory: 32Gi, gpus: [{model: A10}, {model: A10}]}
  - {name: b, cpu: 2, memory: 32Gi, gpus: [{model: A10G}]}
"""
HEADER = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec\n"
PODS = HEADER + "x,3000,1024,1,600,\ny,3000,1024,1,600,\nz,0,0,1,1000,\nlate,0,0,1,500,\n"


@pytest.fixture
def replay(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*flags, pods=PODS, nodes=NODES):
        name = "pods.csv" if isinstance(pods, str) else "pods.json"
        (tmp_path / "nodes.yaml").write_text(nodes)
        (tmp_path / name).write_text(pods if isinstance(pods, str) else json.dumps({"items": pods}))
        line = ["replay", "--nodes=nodes.yaml", f"--pods={name}", *flags]
        result = CliRunner().invoke(app, line, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return run


@pytest.fixture
def placed(replay, tmp_path):
    def run(*flags, **files):
        replay("--placements=out.csv", *flags, **files)
        header, *rows = csv.reader((tmp_path / "out.csv").read_text().splitlines())
        assert header == ["pod", "node", "gpus"]
        return [" ".join(row).strip() for row in rows]

    return run


def test_pods_come_in_file_order_and_need_their_cpu(placed):
    assert placed() == ["x a 0", "y a 1", "z b 0", "late"]


def test_policies_are_compared_in_every_format(replay):
    pods = HEADER + "x,0,0,1,500,A10\ny,0,0,1,500,A10\nz,0,0,1,1000,A10\n"
    flags = ("--policy=binpack,spread", "--policy=priced")
    report = json.loads(replay(*flags, "-o", "json", pods=pods))
    figures = [(each["policy"], each["placed"], each["allocated_gpus"]) for each in report["items"]]
    assert figures == [("binpack", 3, 2), ("spread", 2, 1), ("priced", 3, 2)]
    assert yaml.safe_load(replay(*flags, "-o", "yaml", pods=pods)) == report
    lines = [line.split() for line in replay(*flags, pods=pods).splitlines()]
    assert ["spread", "2", "1", "1.00", "33.33%", "-"] in lines


def test_gpu_spec_names_whole_models(placed):
    pods = HEADER + "x,0,0,2,1000,T4|A10\ny,0,0,1,100,A10\nz,0,0,1,100,A10|a10g\n"
    assert placed(pods=pods) == ["x a 0|1", "y", "z b 0"]


def test_a_clusters_pods_are_placed_afresh(placed):
    booked = {"gpubus.io/assignment": "{}"}
    pods = [
        pod("done", gpu=2) | {"status": {"phase": "Succeeded"}},
        pod("moved", container(mem=20000), container("two", mem=20000), spec={"nodeName": "b"}, annotations=booked),
        pod("wrong", mem=1, percent=1),
        pod("plain", cpu=7),
        pod("no-room", cpu=7),
    ]  # fmt: skip
    want = ["default/moved a 0|1", "default/wrong", "default/plain a", "default/no-room"]
    assert placed(pods=pods) == want


def test_the_kubelet_picks_on_an_observe_node(placed):
    nodes = "nodes: [{name: a, mode: observe, gpus: [{model: T4}, {model: T4}, {model: T4}]}]"
    pods = [pod("x", gpu=1), pod("share", mem=1), pod("y", gpu=2), pod("z", gpu=1)]
    want = ["default/x a 0", "default/share", "default/y a 1|2", "default/z"]
    assert placed(pods=pods, nodes=nodes) == want


@pytest.mark.parametrize(("ratio", "count"), [(3, 18), (0.5, 3)])
def test_inflating_repeats_or_drops_pods_by_the_seed(placed, ratio, count):
    pods = HEADER + "".join(f"p{n},0,0,1,500,\n" for n in range(8))
    first, again, other = (
        placed(f"--inflate={ratio}", f"--seed={s}", pods=pods) for s in (1, 1, 2)
    )
    assert first == again != other
    assert len({row.split()[0] for row in first}) == len(first) == count


def test_users_text_stays_text(replay, placed):
    assert placed(pods=HEADER + '"=SUM(1,2)",0,0,2,1000,\n') == ["'=SUM(1,2) a 0|1"]
    assert "[red]\\x1b" in replay(pods=[pod("p", container("[red]\x1b", mem=1, percent=1))])


def test_a_plot_names_each_policy(replay, tmp_path):
    replay("--policy=priced,spread", "--plot=out.svg")
    text = (tmp_path / "out.svg").read_text()
    assert ["priced: " in text, "spread: " in text, "binpack: " in text] == [True, True, False]


WRONG = {
    "a policy": (["--policy=best"], {}, "use priced, binpack, spread"),
    "two results in one file": (["--policy=priced,spread", "--placements=o.csv"], {}, "only one --policy"),
    "a plot's format": (["--plot=out.doc"], {}, "end it in .png"),
    "no such folder": (["--placements=no/o.csv"], {}, "a folder that exists"),
    "an input as output": (["--placements=pods.csv"], {}, "would be overwritten"),
    "no demand to inflate": (["--inflate=1"], {"pods": HEADER + "x,1,1,0,0,"}, "a pod that asks for a GPU"),
    "no cards": ([], {"nodes": "nodes: [{name: a}]"}, "no node has a GPU"),
}  # fmt: skip


@pytest.mark.parametrize(("flags", "files", "cure"), WRONG.values(), ids=list(WRONG))
def test_wrong_usage(replay, flags, files, cure):
    with pytest.raises(UsageError, match=cure):
        replay(*flags, **files)


P40 = "nodes: [{name: a, gpus: [{model: P40}]}, {name: b, gpus: [{model: T4}]}]"


def test_a_model_of_unknown_size_takes_fractions(placed):
    pods = HEADER + "".join(f"p{n},0,0,1,250,P40\n" for n in range(5))
    assert placed(pods=pods, nodes=P40) == [*(f"p{n} a 0" for n in range(4)), "p4"]


def test_an_unknown_size_is_refused_only_if_a_pod_could_need_it(placed):
    elsewhere = pod("x", mem=1000, annotations={"nvidia.com/use-gputype": "T4"})
    assert placed(pods=[elsewhere], nodes=P40) == ["default/x b 0"]
    with pytest.raises(UsageError, match=r"'P40' is not known, and default/x asks .* memory_mib"):
        placed(pods=[pod("x", mem=1000)], nodes=P40)


def test_pods_without_gpus_stay_on_the_nodes_that_are_not_replayed(placed):
    pods = [
        pod("web", cpu=8, spec={"nodeName": "cpu-1"}),
        pod("waiting", cpu=8, on="cpu-1"),
        pod("helper", cpu=1, spec={"nodeName": "gpu-1"}),
        pod("train", gpu=2, cpu=7, spec={"nodeName": "gpu-1"}),
    ]
    nodes = "nodes: [{name: a, cpu: 8, gpus: [{model: T4}, {model: T4}]}]"
    assert placed(pods=pods, nodes=nodes) == ["default/helper a", "default/train a 0|1"]


def test_selectors_and_taints_hold_unless_no_node_would_do(placed):
    nodes = """nodes:
    - {name: a, taints: [{key: ml}], gpus: [{model: T4}, {model: T4}]}
    - {name: b, gpus: [{model: T4}]}"""
    tolerant = {"tolerations": [{"key": "ml", "operator": "Exists"}]}
    pods = [
        pod("picky", gpu=1, on="a", spec=tolerant),
        pod("plain", gpu=1),
        pod("kept-off", gpu=1),
        pod("foreign", gpu=1, on="gone"),
    ]
    want = ["default/picky a 0", "default/plain b 0", "default/kept-off", "default/foreign a 1"]
    assert placed(pods=pods, nodes=nodes) == want


def test_replicas_are_parted_as_the_server_parts_them(placed):
    pods = [pod(name, mem=1000) for name in "xy"]
    for each in pods:
        each["metadata"]["ownerReferences"] = [{"kind": "ReplicaSet", "uid": "r", "controller": True}]  # fmt: skip
    assert len({row.split(" ", 1)[1] for row in placed("--policy=binpack", pods=pods)}) == 2

"""A small file that stands for a huge one, or a huge one, is refused by every reader."""

import json

import pytest

from gpubus.inputs.jobs import load_jobs
from gpubus.inputs.nodes import load_nodes
from gpubus.inputs.pods import load_pods
from gpubus.inputs.prices import Prices
from gpubus.inputs.quotas import load_quotas
from gpubus.inputs.workloads import load_manifests
from pipeline.errors import UsageError
from tests.support.manifests import pod


def plan(path):
    return load_manifests([path], 10_000)


def chain(link, count):
    return "a0: &a0 {x: 1}\n" + "".join(
        f"a{n + 1}: &a{n + 1} {link.replace('*', f'*a{n}')}\n" for n in range(count)
    )


YAML = {
    "aliases of a string": (f"a: [&a {'x' * 900_000}{', *a' * 20_000}]", "32,000,000 characters"),
    "nested aliases": (chain("[*, *, *]", 30), "2,000,000 values"),
    "merges": (chain("{<<: [*, *]}", 40), "2,000,000 values"),
    "depth through aliases": (chain("[*]", 1500), "nested over 100 deep"),
    "deep blocks": ("- " * 400_000, "nested over 100 deep"),
    "documents": ("---\n" * 50_001, "50,000 documents"),
}


@pytest.mark.parametrize("load", [plan, load_nodes, load_pods, load_quotas, Prices])
@pytest.mark.parametrize(("text", "message"), YAML.values(), ids=list(YAML))
def test_yaml(tmp_path, load, text, message):
    (tmp_path / "f.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        load(tmp_path / "f.yaml")


HEADER = "job,submit_s,duration_s,gpus_per_pod,sn,name,model,price,gpu,num_gpu,gpu_milli,cpu_milli,memory_mib"


@pytest.mark.parametrize("load", [load_jobs, load_nodes, load_pods, Prices])
@pytest.mark.parametrize(("count", "message"), [(1000, "1,000 columns"), (100_000, "a line of over")])  # fmt: skip
def test_columns(tmp_path, load, count, message):
    (tmp_path / "f.csv").write_text(HEADER + "".join(f",c{n}" for n in range(count)))
    with pytest.raises(UsageError, match=message):
        load(tmp_path / "f.csv")


LARGE = pod(annotations={"note": "x" * 100_000})
REPLICAS = {"kind": "Deployment", "metadata": {"name": "d"}, "spec": {"replicas": 10_000, "template": LARGE}}  # fmt: skip
OTHERS = {
    "large replicas": (plan, "f.json", json.dumps(REPLICAS), "past 100 MiB"),
    "JSON objects": (plan, "f.json", "{}" * 50_001, "50,000 documents"),
    "a long number": (plan, "f.yaml", "a: !!int 0x" + "f" * 9000, "is no tag"),
    "keys": (load_pods, "f.json", json.dumps(pod(spec=dict.fromkeys(range(1001), 0))), "1,000 columns or keys"),
    "lines": (load_jobs, "f.csv", HEADER + "\n" * 3_000_000, "2,000,000 lines"),
    "prices": (Prices, "f.csv", "model,price\n" + "T4,1\n" * 1001, "1,000 prices"),
    "a long model": (load_nodes, "f.csv", f"sn,cpu_milli,memory_mib,gpu,model\na,1,99,1,{'x' * 97}", "too long"),
}  # fmt: skip


@pytest.mark.parametrize(("load", "name", "text", "message"), OTHERS.values(), ids=list(OTHERS))
def test_others(tmp_path, load, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(UsageError, match=message):
        load(tmp_path / name)

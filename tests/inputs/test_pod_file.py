"""Pod files as people save them."""

import json

import pytest

from gpubus.inputs.pods import load_pods
from pipeline.errors import UsageError
from pipeline.host import Host, host_need
from pipeline.manifests import read_request
from tests.support.manifests import pod

HEADER = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec"


def load(tmp_path, name, content):
    (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return load_pods(tmp_path / name)


TABLES = {
    "clean": f"{HEADER}\nx,6000,512,1,460,T4|P100\n",
    "a spreadsheet's": f"\ufeffPods;;\r\n\r\n{HEADER.upper().replace(',', ';')}\r\nx;6000,0;512;1;460;T4 | P100\r\n;;\r\n",
    "models joined by commas": f'{HEADER}\nx,6000,512,1,460,"T4, P100"',
}


@pytest.mark.parametrize("text", TABLES.values(), ids=list(TABLES))
def test_tables(tmp_path, text):
    ((name, manifest, models),) = load(tmp_path, "pods.csv", text)
    (ask,) = read_request(manifest).asks
    assert (name, host_need(manifest), models) == ("x", Host(6000, 512, 1), ("t4", "p100"))
    assert (ask.count, ask.memory_percent, ask.cores) == (1, 46, 46)


@pytest.mark.parametrize(
    "wrap", [lambda one: one, lambda one: {"items": [one]}], ids=["pod", "list"]
)
def test_a_limit_stands_for_a_missing_request(tmp_path, wrap):
    (listed,) = load(tmp_path, "pods.json", wrap(pod("x", gpu=1, cpu="500m", memory="1Gi")))
    assert (listed.name, host_need(listed.pod)) == ("default/x", Host(500, 1024, 1))


WRONG = {
    "no rows": ("pods.csv", HEADER, "has no pod"),
    "a fraction": ("pods.csv", f"{HEADER}\nx,1,1,1,0.46,", "line 2: gpu_milli is '0.46'"),
    "too fine a share": ("pods.csv", f"{HEADER}\nx,1,1,1,455,", "line 2: .*multiple of 10"),
    "a share of no card": ("pods.csv", f"{HEADER}\nx,1,1,0,500,", "line 2: .*num_gpu is 0"),
    "too many cards": ("pods.csv", f"{HEADER}\nx,1,1,65,1000,", "line 2: num_gpu is 65"),
    "a table for people": ("pods.txt", "NAME READY", "not a list of pods.*-o json"),
    "no items": ("pods.json", {"pods": []}, "has no items"),
    "another kind": ("pods.json", {"items": [pod(), {"kind": "Node"}]}, r"items\[1\] is a 'Node'"),
    "no containers": ("pods.json", {"items": [{"metadata": {"name": "x"}}]}, "spec.containers"),
    "a bad size": ("pods.json", {"items": [pod(memory="4 GB")]}, r"items\[0\]: memory '4 GB'"),
}


@pytest.mark.parametrize(("name", "content", "message"), WRONG.values(), ids=list(WRONG))
def test_wrong_files(tmp_path, name, content, message):
    with pytest.raises(UsageError, match=message):
        load(tmp_path, name, content)

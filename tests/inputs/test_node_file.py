"""Node files as people write them."""

import pytest

from gpubus.inputs.nodes import GpuSpec, NodeSpec, load_nodes
from pipeline.errors import UsageError

HEADER = "sn,cpu_milli,memory_mib,gpu,model"
T4 = GpuSpec(model="T4", memory_mib=15360, reserved_mib=450)


def load(tmp_path, content, name="nodes.yaml"):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_nodes(path)


def test_every_field_and_the_defaults(tmp_path):
    text = """
nodes:
  - name: 007
    cpu: 64
    memory: 256Gi
    mode: observe
    labels: {zone: no, rack: 1.10}
    gpus:
      - {model: Tesla T4, memory_mib: 15360}
      - &h100 {model: NVIDIA H100 80GB HBM3, mig: true}
      - {<<: *h100, reserved_mib: 1}
  - name: cpu
    gpus:
"""
    h100 = {"model": "NVIDIA H100 80GB HBM3", "memory_mib": 81559, "mig": True}
    gpus = (
        GpuSpec(model="Tesla T4", memory_mib=15360, reserved_mib=0),
        GpuSpec(**h100, reserved_mib=480),
        GpuSpec(**h100, reserved_mib=1),
    )
    assert load(tmp_path, text) == [
        NodeSpec(name="007", mode="observe", labels={"zone": "no", "rack": "1.10"}, gpus=gpus),
        NodeSpec(name="cpu"),
    ]


TABLES = {
    "clean": f"{HEADER}\na,64000,1024,2,T4\n",
    "Windows": f"\ufeff{HEADER}\r\na,64000,1024,2,T4\r\n",
    "semicolons": "sn;cpu_milli;memory_mib;gpu;model\na;64000;1024;2,0;T4",
    "tabs": "sn\tcpu_milli\tmemory_mib\tgpu\tmodel\na\t64000\t1024\t2\tT4",
    "a title and blank rows": f"Our nodes,,,,\n\n{HEADER}\n,,,,\na,64000,1024,2,T4\n\n",
    "spaces, quotes and capitals": 'SN, CPU Milli, Memory_MiB, GPU, Model \n "a", 64000.0, 1024, 2, T4 ',
    "formatted numbers": f"{HEADER}\na,6.4000E+04,1\u00a0024,2.00E+00,T4",
    "other columns": "model,note,gpu,memory_mib,cpu_milli,sn,\nT4,hi,2,1024,64000,a,",
}


@pytest.mark.parametrize("text", TABLES.values(), ids=list(TABLES))
def test_tables(tmp_path, text):
    want = NodeSpec(name="a", cpu="64000m", memory="1024Mi", gpus=(T4, T4))
    assert load(tmp_path, text, "nodes.csv") == [want]


WRONG_YAML = {
    "empty": ("", "starts with `nodes:`"),
    "no nodes": ("nodes: []", "has 0 nodes"),
    "a tab": ("nodes:\n\t- name: a", "line 2: .*indenting with spaces"),
    "no name": ("nodes: [{cpu: 4}]", r"nodes\[0\]: object missing required field name; add it"),
    "a misspelt field": ("nodes: [{name: a, gpu: []}]", "unknown field gpu; use one of name, cpu"),
    "a field twice": ("nodes: [{name: a, cpu: 1, cpu: 2}]", "cpu is given twice"),
    "a name twice": ("nodes: [{name: a}, {name: a}]", r"nodes\[1\]: the name a is used twice"),
    "a bad name": ("nodes: [{name: My_Node}]", "name 'My_Node' cannot name a node; use"),
    "a bad mode": ("nodes: [{name: a, mode: shared}]", r"nodes\[0\].mode: .*write share or observe"),
    "memory in bytes": ("nodes: [{name: a, memory: 256}]", "memory is '256'; write a size with its unit"),
    "a bad label": ("nodes: [{name: a, labels: {a b: c}}]", "labels has 'a b'"),
    "a count of cards": ("nodes: [{name: a, gpus: 2}]", r"nodes\[0\].gpus: .*write a list"),
    "an unknown model": ("nodes: [{name: a, gpus: [{model: NVIDIA A11}]}]", "give the card a memory_mib"),
    "a size with a unit": ("nodes: [{name: a, gpus: [{model: x, memory_mib: 16Gi}]}]", "whole number of MiB"),
    "all reserved": ("nodes: [{name: a, gpus: [{model: T4, reserved_mib: 15360}]}]", "keep it below 15360"),
    "Latin-1": ("nodes: [] # é".encode("latin-1"), "save it as UTF-8"),
    "endless nesting": ("nodes: " + "[" * 100_000, "nest"),
    "too large": ("#" * (8 * 2**20 + 1), "over the limit of 8 MiB"),
}  # fmt: skip
WRONG_TABLES = {
    "a missing column": ("sn,cpu_milli,gpu,model\n", "has no column memory_mib"),
    "an ambiguous number": (f"{HEADER}\na,64.000,1024,2,T4", "line 2: cpu_milli is '64.000'"),
    "a rounded number": (f"{HEADER}\na,64000,2.62E+05,2,T4", "line 2: memory_mib is '2.62E"),
    "a shifted row": (f"{HEADER}\na,64,000,1024,2,T4", "line 2 has more cells"),
    "an empty cell": (f"{HEADER}\na,64000,,2,T4", "line 2: memory_mib is empty"),
    "too many cards": (f"{HEADER}\na,64000,1024,9999999999,T4", "at most 64 cards"),
}


@pytest.mark.parametrize(("content", "message"), WRONG_YAML.values(), ids=list(WRONG_YAML))
def test_wrong_yaml(tmp_path, content, message):
    with pytest.raises(UsageError, match=message):
        load(tmp_path, content)


@pytest.mark.parametrize(("content", "message"), WRONG_TABLES.values(), ids=list(WRONG_TABLES))
def test_wrong_tables(tmp_path, content, message):
    with pytest.raises(UsageError, match=message):
        load(tmp_path, content, "nodes.csv")


OVERSIZED = {
    "nodes.yaml": ("nodes:\n", "- {{name: n{}}}\n", "\t]broken"),
    "nodes.csv": (f"{HEADER}\n", "n{},1000,1024,0,\n", "broken,x,x,x,x"),
}


@pytest.mark.parametrize("name", OVERSIZED)
def test_an_oversized_file_is_refused_before_its_end_is_read(tmp_path, name):
    head, row, broken = OVERSIZED[name]
    with pytest.raises(UsageError, match="has over 10000 nodes"):
        load(tmp_path, head + "".join(map(row.format, range(10_050))) + broken, name)

"""Every manifest in examples/ starts, on the nodes that it is written for."""

from pathlib import Path

import yaml

from tests.support.reader import EXAMPLES, Reader

NODE_FILES = (Path(__file__).parents[2] / "gpubus/local/nodes.yaml", EXAMPLES / "nodes/mig.yaml")
NODES = [node for path in NODE_FILES for node in yaml.safe_load(path.read_text())["nodes"]]


async def test_every_example_starts(stack, monkeypatch, capsys, tmp_path):
    rounds = [
        {"team-quotas": 0, "team-work": 4, "training-gang": 2},
        {"workload": 9},
        {"teams": 0, "too-big": 1, "first-share": 1, "notebook": 1},
        {"vllm": 2},
        {"mig": 2},
    ]
    assert {name for each in rounds for name in each} == {p.stem for p in EXAMPLES.glob("*.yaml")}
    reader = Reader(stack, monkeypatch, capsys, tmp_path)
    await reader.run("kubectl cordon mig")
    for files in rounds:
        await reader.clear()
        if "mig" in files:
            await reader.run("kubectl uncordon mig")
        await reader.run("kubectl apply" + "".join(f" -f examples/{name}.yaml" for name in files))
        await reader.running(sum(files.values()))
        if "vllm" in files:
            await reader.sees("gpubus serving", "vllm vLLM - 2/2 … 2x45%", "http:8000")

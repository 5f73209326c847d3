"""A pool grows and shrinks, with the real kube-scheduler and a stand-in for the autoscaler."""

import asyncio
from pathlib import Path

import yaml

from benchmarks.launch import launched_stack
from benchmarks.scale_up import POOL, grow_and_shrink, workload


def test_from_no_nodes_to_what_a_plan_needs_and_back(tmp_path):
    (pools := tmp_path / "pools.yaml").write_text(yaml.safe_dump({"nodes": [POOL]}))
    pods = workload(24, seed=4)
    assert any(pod["metadata"]["labels"] for pod in pods)
    with launched_stack(tmp_path, f"--node-pools={pools}") as stack:
        where = (Path(stack.info.kubeconfig), stack.info.server, pools)
        report = asyncio.run(grow_and_shrink(*where, pods))
    assert 2 <= report["planned"] <= report["peak"]
    assert report["nodes"] <= report["planned"] + 1

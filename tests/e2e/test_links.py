"""Links and the choice of card, from a node file to the commands."""

import json

import yaml

from tests.support.cluster import assignment
from tests.support.manifests import pod
from tests.support.servers import until

NODES = [
    {"name": "dgx", "gpus": [{"model": "Tesla V100-SXM2-32GB"}] * 8},
    {"name": "t4", "gpus": [{"model": "Tesla T4"}]},
]


async def test_a_pair_is_linked_a_share_is_cheap_and_the_commands_say_so(cluster, gpubus, tmp_path):
    async def linked():
        return "0 0 NV1 to 1-2; NV2 to 3-4; SYS to 5-7" in " ".join(
            gpubus("top", "node", "-d").split()
        )

    await until(linked)
    pods = [pod("pair", gpu=2), pod("share", mem=4000)]
    (tmp_path / "pods.yaml").write_text(yaml.safe_dump_all(pods))
    plan = json.loads(gpubus("plan", "-ojson", "-f", str(tmp_path / "pods.yaml")))["pods"]
    await cluster.create(*pods)
    await cluster.settled(2)
    live = {each["metadata"]["name"]: each for each in await cluster.items()}
    for planned, name, node in zip(plan, ("pair", "share"), ("dgx", "t4"), strict=True):
        assert planned["node"] == live[name]["spec"]["nodeName"] == node
        assert planned["containers"] == assignment(live[name])["containers"]
    assert "GPUs 2, 3 are joined by NV2" in " ".join(gpubus("why", "pair").split())
    await cluster.create(pod("bound", gpu=5, annotations={"nvidia.com/numa-bind": "true"}))
    await cluster.refused("bound", "too few free GPUs share a NUMA node")
    assert "0, 1 on node 0; 4, 5, 6, 7 on node 1" in " ".join(gpubus("why", "bound").split())

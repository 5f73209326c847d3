"""The chart's values for the queue, gangs and node pools."""

import yaml

from gpubus.inputs.pools import load_pools
from tests.chart.helm import render


async def test_they_reach_the_server_and_the_scheduler():
    gangs = {"installCrds": ["scheduling.volcano.sh"], "enqueueVolcanoGroups": True, "schedulerAliases": ["volcano"]}  # fmt: skip
    objects = await render({"gangs": gangs, "server": {"reserveAfterSeconds": 0}})
    (server,) = objects["Deployment", "gpubus-server"]["spec"]["template"]["spec"]["containers"]
    assert {"--reserve-after-seconds=0", "--enqueue-volcano-groups"} <= set(server["args"])
    config = yaml.safe_load(objects["ConfigMap", "gpubus-scheduler"]["data"]["config.yaml"])
    assert [profile["schedulerName"] for profile in config["profiles"]] == ["gpubus", "volcano"]
    assert config["extenders"][0]["httpTimeout"] == "75s"
    assert [name for _, name in objects if "podgroups" in name] == [
        "podgroups.scheduling.volcano.sh"
    ]
    (version,) = objects["CustomResourceDefinition", "podgroups.scheduling.volcano.sh"]["spec"]["versions"]  # fmt: skip
    spec = version["schema"]["openAPIV3Schema"]["properties"]["spec"]
    assert "subGroupPolicy" in spec["properties"], "Grove looks for it"


async def test_node_pools_reach_the_server_as_a_file_that_it_reads(tmp_path):
    pool = {"name": "t4", "cpu": 7, "labels": {"pool": "true"}, "gpus": [{"model": "Tesla T4"}]}
    objects = await render({"server": {"nodePools": [pool]}})
    (tmp_path / "p.yaml").write_text(
        objects["ConfigMap", "gpubus-node-pools"]["data"]["pools.yaml"]
    )
    assert [(p.name, p.cpu, p.labels) for p in load_pools(tmp_path / "p.yaml")] == [("t4", "7", {"pool": "true"})]  # fmt: skip
    spec = objects["Deployment", "gpubus-server"]["spec"]["template"]["spec"]
    assert "--node-pools=/etc/gpubus/pools/pools.yaml" in spec["containers"][0]["args"]
    assert {"name": "pools", "configMap": {"name": "gpubus-node-pools"}} in spec["volumes"]
    rules = objects["Role", "gpubus-server"]["rules"]
    assert [r["verbs"] for r in rules if r.get("resourceNames") == ["gpubus-node-pools"]] == [["get", "patch"]]  # fmt: skip
    assert ("ConfigMap", "gpubus-node-pools") not in await render({})

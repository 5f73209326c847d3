"""The chart's values for the queue and for gangs."""

import yaml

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

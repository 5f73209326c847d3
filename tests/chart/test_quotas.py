"""The chart's values for quotas."""

from tests.chart.helm import render


async def test_they_reach_the_server_and_install_only_the_named_definitions():
    quotas = {"installCrds": ["nos.nebuly.com"], "lendUnguaranteed": True, "cardGb": 32}
    objects = await render({"quotas": quotas})
    (server,) = objects["Deployment", "gpubus-server"]["spec"]["template"]["spec"]["containers"]
    assert {"--lend-unguaranteed", "--quota-card-gb=32"} <= set(server["args"])
    assert sorted(name for _, name in objects if "elasticquotas" in name) == [
        "compositeelasticquotas.nos.nebuly.com",
        "elasticquotas.nos.nebuly.com",
    ]


async def test_teams_are_defined_by_default_and_outlast_the_release():
    for values in {}, {"quotas": None}, {"quotas": {"installTeamCrd": None}}:  # As --reuse-values.
        objects = await render(values)
        notes = objects["CustomResourceDefinition", "teams.gpubus.io"]["metadata"]["annotations"]
        assert notes["helm.sh/resource-policy"] == "keep"
        assert ("CustomResourceDefinition", "queues.scheduling.run.ai") not in objects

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

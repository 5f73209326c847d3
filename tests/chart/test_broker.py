"""The chart's broker, as rendered with no cluster to ask. tests/kubelet installs and upgrades it."""

import shutil

import pytest
import yaml

from deploy.chart_files import CHART
from tests.chart.helm import render
from tests.chart.test_chart import ROOT, flags_of, pod_of

CLAIM = ("PersistentVolumeClaim", "gpubus-broker")


def data_volume(objects):
    volumes = pod_of(objects, "Deployment", "broker")["spec"]["volumes"]
    return next(each for each in volumes if each["name"] == "data").get("persistentVolumeClaim")


async def test_by_default_the_broker_has_a_claim_that_no_tool_deletes():
    objects = await render({})
    assert data_volume(objects) == {"claimName": "gpubus-broker"}
    assert objects[CLAIM]["metadata"]["annotations"] == {
        "helm.sh/resource-policy": "keep",
        "argocd.argoproj.io/sync-options": "Delete=false,Prune=false",
    }


async def test_it_can_have_another_claim_or_none():
    for persistence, claim in [({"existingClaim": "7"}, {"claimName": "7"}), ({"enabled": False}, None)]:  # fmt: skip
        objects = await render({"kafka": {"persistence": persistence}})
        assert (data_volume(objects), CLAIM in objects) == (claim, False)


@pytest.mark.parametrize("file", sorted(ROOT.glob("tests/fixtures/values-*.yaml")), ids=lambda f: f.stem)  # fmt: skip
async def test_an_earlier_charts_default_does_not_turn_the_volume_off(file, tmp_path):
    reused = shutil.copytree(CHART, tmp_path / "chart")
    shutil.copy(file, reused / "values.yaml")
    assert data_volume(await render({}, chart=reused)) == {"claimName": "gpubus-broker"}
    own = {"kafka": {"persistence": {"existingClaim": "mine"}}}
    assert data_volume(await render(own, chart=reused)) == {"claimName": "mine"}


async def test_clients_log_in_and_every_rendering_is_the_same():
    objects = await render({"tls": {"serverSecret": "a", "schedulerSecret": "b"}})
    for workload in ("Deployment", "server"), ("DaemonSet", "agent-share"), ("DaemonSet", "agent-observe"):  # fmt: skip
        flags = flags_of(objects, *workload)
        assert (flags["address"], bool(flags["cert_file"])) == (
            "gpubus-broker.gpubus.svc:9093",
            True,
        )
        volumes = pod_of(objects, *workload)["spec"]["volumes"]
        assert "gpubus-broker-tls" not in yaml.safe_dump(volumes)
    assert await render({}) == await render({})

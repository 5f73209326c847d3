"""What the chart renders for other platforms and tools, and from a release's values."""

import shutil

import pytest
import yaml

from deploy.chart_files import CHART
from tests.chart.helm import EVERYTHING, HelmError, render
from tests.chart.test_chart import ROOT, flags_of, pod_of

TAGS = {"1.33": "v1.33.0", "v1.31.2+k3s1": "v1.31.2", "v1.32.4-gke.1415000": "v1.32.4"}


@pytest.mark.parametrize(("version", "tag"), TAGS.items())
async def test_the_scheduler_follows_any_spelling_of_the_version(version, tag):
    scheduler = pod_of(await render({}, version=version), "Deployment", "scheduler")
    assert scheduler["spec"]["containers"][0]["image"] == f"registry.k8s.io/kube-scheduler:{tag}"


async def test_kubernetes_1_30_is_refused():
    with pytest.raises(HelmError, match=r"requires kubeVersion: >=1\.31"):
        await render({}, version="v1.30.14")


async def test_aks_is_told_to_leave_the_webhook_alone():
    registration = (await render({}))["MutatingWebhookConfiguration", "gpubus"]
    assert registration["metadata"]["annotations"]["admissions.enforcer/disabled"] == "true"


def test_the_chart_has_no_link_for_flux_to_drop():
    assert [path for path in CHART.rglob("*") if path.is_symlink()] == []


async def test_openshift_chooses_the_ids_and_lets_only_the_node_pods_be_privileged():
    values = {"mps": {"enabled": True}, "podSecurityContext": {"fsGroup": 1000680000}}
    plain, objects = await render(values), await render(values, apis=["security.openshift.io/v1"])
    assert ("Role", "gpubus-privileged") not in plain
    (rule,) = objects["Role", "gpubus-privileged"]["rules"]
    assert (rule["resourceNames"], rule["verbs"]) == (["privileged"], ["use"])
    (subject,) = objects["RoleBinding", "gpubus-privileged"]["subjects"]
    for name in ("agent-share", "agent-observe", "mps"):
        assert pod_of(objects, "DaemonSet", name)["spec"]["serviceAccountName"] == subject["name"]
    for name in ("server", "scheduler", "kafka", "broker"):
        before, after = (pod_of(o, "Deployment", name)["spec"] for o in (plain, objects))
        assert after.get("serviceAccountName") != subject["name"]
        ids = {"runAsUser": 65532, "runAsGroup": 65532}
        assert before["securityContext"] == after["securityContext"] | ids
        assert not after["securityContext"].keys() & ids


@pytest.mark.parametrize(
    "file", sorted(ROOT.glob("tests/fixtures/values-*.yaml")), ids=lambda f: f.stem
)
async def test_a_releases_values_still_render_even_as_the_only_ones(file, tmp_path):
    """`helm upgrade --reuse-values` puts the old chart's values in place of the new chart's."""
    reused = shutil.copytree(CHART, tmp_path / "chart")
    shutil.copy(file, reused / "values.yaml")
    values = yaml.safe_load(file.read_text())
    values["kafka"]["persistence"]["enabled"] = True  # The two defaults that are not reused.
    values["agent"]["driverLimits"] = True
    given = await render(values)
    assert await render({}, chart=reused) == given
    assert await render(EVERYTHING, chart=reused) == await render(EVERYTHING)
    assert flags_of(given, "Deployment", "server")["allow_scale_down"] is False


async def test_scale_down_can_be_allowed():
    objects = await render({"server": {"allowScaleDown": True}})
    assert flags_of(objects, "Deployment", "server")["allow_scale_down"] is True

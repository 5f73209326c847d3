"""The chart makes the registration that the code does, and gives the server the same settings."""

import pytest
import yaml

from consumers.extender.admission import webhook_configuration
from deploy.chart_files import CHART
from gpubus.cli.routing import routing_settings
from pipeline.events import decode
from pipeline.routing import RoutingSettings
from tests.chart.helm import HelmError, render
from tests.chart.test_chart import flags_of

TRIAL = {
    "agent": {"mode": "observe", "nodeSelector": {"nvidia.com/gpu.present": None}},
    "webhook": {"routing": "opt-in", "leaveSchedulers": ["volcano", "a.b"], "resourceMap": {"b.c/z": "nvidia.com/gpu", "b.c/a": "nvidia.com/gpumem"}},
}  # fmt: skip
IGNORED = tuple(yaml.safe_load((CHART / "values.yaml").read_text())["webhook"]["ignoredNamespaces"])
CASES = {
    "the defaults": ({}, {"share_node_selector": "gpubus.io/mode!=observe,nvidia.com/gpu.present=true"}),
    "a trial": (TRIAL, {"routing": "opt-in", "leave_schedulers": ("volcano", "a.b"), "resource_map": TRIAL["webhook"]["resourceMap"]}),
}  # fmt: skip


@pytest.mark.parametrize(("values", "fields"), CASES.values(), ids=list(CASES))
async def test_registration_and_server_agree(values, fields):
    objects = await render(values)
    made, want = objects["MutatingWebhookConfiguration", "gpubus"], RoutingSettings(**fields)
    whole = RoutingSettings(**fields, ignored_namespaces=IGNORED)
    assert decode(made["metadata"]["annotations"]["gpubus.io/routing"], RoutingSettings) == whole
    address = made["webhooks"][0]["clientConfig"]
    assert made["webhooks"] == webhook_configuration(address, whole)["webhooks"]
    flags = flags_of(objects, "Deployment", "server")
    names = ("routing", "leave_scheduler", "map_resource", "share_node_selector")
    assert routing_settings(*map(flags.get, names)) == want


@pytest.mark.parametrize(
    "wrong", [{"leaveSchedulers": ["gpubus"]}, {"resourceMap": {"a.b/c": "nvidia.com/memory"}}]
)
async def test_a_wrong_value_is_refused(wrong):
    with pytest.raises(HelmError, match=f"/webhook/{next(iter(wrong))}"):
        await render({"webhook": wrong})

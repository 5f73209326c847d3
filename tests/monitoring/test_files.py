"""The committed dashboards, rules and schemas, against the code."""

import json
import re
import subprocess

import pytest
import yaml
from jsonschema import Draft202012Validator

from consumers.exporter.stranded import Stranded
from consumers.exporter.waiting import REASONS
from consumers.metrics import Metrics
from deploy import dashboards, schemas
from tests.support.compose import ROOT
from tests.support.promtool import promtool
from tests.support.world import World

RULES = ROOT / "deploy" / "prometheus"
MANUAL = ROOT / "docs" / "monitoring.md"
FIXTURES = ROOT / "tests" / "fixtures" / "v1"
SAMPLES = {
    "gpus.json": "gpus",
    "pod-resources.json": "pod-resources",
    "heartbeat.json": "heartbeats",
    "usage.json": "usage",
    "decision.json": "decisions",
    "decision-stopped.json": "decisions",
}


@pytest.fixture
async def exposition():
    world = World()
    world.add_node("a", 16000)
    return b"".join([each async for each in Metrics(world.view).exposition(())]).decode()


def families(text):
    return {
        n for n in re.findall(r"^# TYPE gpubus_(\w+)", text, re.M) if not n.endswith("_created")
    }


def run_promtool(*arguments, stdin=""):
    command = [promtool(), *arguments]
    result = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("maker", [dashboards, schemas], ids=lambda maker: maker.__name__)
def test_the_committed_files_are_current(maker):
    committed = {path.name: path.read_text() for path in maker.FOLDER.iterdir()}
    current = committed == maker.files()
    assert current, f"run: python -m {maker.__name__}"


@pytest.mark.parametrize("name", dashboards.files())
def test_panels_have_their_own_ids_and_titles_and_fill_the_grid(name):
    panels = json.loads(dashboards.files()[name])["panels"]
    for key in ("id", "title"):
        assert len({panel[key] for panel in panels}) == len(panels)
    cells = [
        (y, x)
        for at in (panel["gridPos"] for panel in panels)
        for y in range(at["y"], at["y"] + at["h"])
        for x in range(at["x"], at["x"] + at["w"])
    ]
    assert sorted(cells) == [(y, x) for y in range(len(cells) // 24) for x in range(24)]


def test_every_metric_that_is_queried_is_exported(exposition):
    text = (RULES / "alerts.yaml").read_text() + "".join(dashboards.files().values())
    queried = set(re.findall(r"gpubus_(\w+?)(?:_bucket|_count)?\b", text))
    assert len(queried) > 40
    assert queried - families(exposition) == set()


def test_the_manual_has_every_metric_alert_and_reason(exposition):
    manual = MANUAL.read_text()
    alerts = re.findall(r"alert: (\w+)", (RULES / "alerts.yaml").read_text())
    names = [*families(exposition), *alerts, *Stranded, *REASONS]
    assert [name for name in names if not re.search(rf"`{name}[`{{]", manual)] == []


def test_promtool_accepts_the_exposition_and_the_configuration(exposition):
    run_promtool("check", "metrics", stdin=exposition)
    run_promtool("check", "config", RULES / "prometheus.yaml")


def test_every_alert_fires_when_it_should_and_not_before():
    run_promtool("test", "rules", RULES / "alerts.test.yaml")
    groups = yaml.safe_load((RULES / "alerts.yaml").read_text())["groups"]
    tests = yaml.safe_load((RULES / "alerts.test.yaml").read_text())["tests"]
    checked = {(c["alertname"], bool(c["exp_alerts"])) for t in tests for c in t["alert_rule_test"]}
    alerts = [rule["alert"] for group in groups for rule in group["rules"]]
    assert checked == {(alert, firing) for alert in alerts for firing in (True, False)}


@pytest.mark.parametrize(("fixture", "topic"), SAMPLES.items())
def test_a_schema_takes_version_1_and_later_fields_but_no_wrong_type(fixture, topic):
    schema = json.loads((schemas.FOLDER / f"{topic}.json").read_text())
    Draft202012Validator.check_schema(schema)
    validator, stored = Draft202012Validator(schema), json.loads((FIXTURES / fixture).read_text())
    validator.validate(stored)
    validator.validate(stored | {"added": 1})
    assert not validator.is_valid(stored | {"node": 7})
    assert not validator.is_valid(stored | {"version": 2})


def test_the_links_between_dashboards_are_not_put_in_a_menu():
    files = list((ROOT / "deploy/grafana/dashboards").glob("*.json"))
    links = [link for file in files for link in json.loads(file.read_text())["links"]]
    assert ["placement" in link for link in links] == [False] * len(files) != []

"""The services of docker-compose.yml as processes, read by a real Prometheus and by kcat."""

import asyncio
import contextlib
import json
import math
import re
import shlex
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import aiohttp
import pytest
import yaml
from jsonschema import Draft202012Validator

from deploy import dashboards, schemas
from gpubus.client.server import ServerClient
from gpubus.local import install
from gpubus.stack_file import read_stack_file
from pipeline.accounts import KEY
from pipeline.bus.settings import KafkaSettings
from pipeline.kube.client import KubeClient
from pipeline.topics import Topic
from tests.support.cluster import Cluster
from tests.support.compose import ROOT, Rehearsal, compose_services, on_host
from tests.support.manifests import pod
from tests.support.quotas import elastic, team, typed
from tests.support.servers import until

VARIABLES = {"$cluster": "", "$node": "mixed", "$__rate_interval": "5m"}


@pytest.fixture(scope="module")
def topics(kafka):
    return KafkaSettings(address=kafka, topic_prefix=f"t{uuid.uuid4().hex[:8]}")


@pytest.fixture(scope="module")
def stack(topics, tmp_path_factory):
    stack = Rehearsal(compose_services(), tmp_path_factory.mktemp("compose"), topics)
    configure_prometheus(stack)
    prometheus = asyncio.run(install.program("prometheus", "prometheus=2.34"))

    def until_healthy(child, timeout_s=120):
        asyncio.run(child.wait_until(lambda: stack.healthy(child.name), timeout_s))

    with contextlib.ExitStack() as running:
        running.enter_context(stack.child("prometheus", [prometheus]))
        plane = running.enter_context(stack.child("control-plane"))
        until_healthy(plane, 1800)  # It may have to install Kubernetes.
        for child in [running.enter_context(stack.child(name)) for name in ("server", "agents")]:
            until_healthy(child)
        stack.info = read_stack_file(stack.folder / "stack")
        yield stack
        plane.send(signal.SIGTERM)
        asyncio.run(plane.finish())


def configure_prometheus(stack):
    """It scrapes more often, and takes the server for two, as a leader and its standby."""
    mounted = on_host(stack.services["prometheus"], "/etc/prometheus")
    config = yaml.safe_load(stack.moved((mounted / "prometheus.yaml").read_text()))
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    (job,) = config["scrape_configs"]
    job["static_configs"].append(job["static_configs"][0] | {"labels": {"instance": "standby"}})
    (stack.folder / "etc").mkdir()
    (stack.folder / "etc" / "prometheus.yaml").write_text(yaml.safe_dump(config))
    (stack.folder / "etc" / "alerts.yaml").symlink_to(mounted / "alerts.yaml")


@pytest.fixture
async def cluster(stack):
    async with KubeClient.connect(Path(stack.info.kubeconfig)) as api:
        yield Cluster(api, stack.info.server)


@pytest.fixture
async def ask(stack):
    """Prometheus's answer from a path of its API."""
    base, timeout = f"http://127.0.0.1:{stack.ports['9090']}", aiohttp.ClientTimeout(total=30)
    async with aiohttp.ClientSession(base, timeout=timeout) as session:

        async def get(path, params=None):
            async with session.get(f"/api/v1/{path}", params=params) as reply:
                assert reply.status == 200, (params, await reply.text())
                return (await reply.json())["data"]

        yield get


def filled(query):
    return re.sub(r"\$\w+", lambda name: VARIABLES[name[0]], query)


async def values(ask, query):
    found = (await ask("query", {"query": filled(query)}))["result"]
    return [value for each in found if math.isfinite(value := float(each["value"][1]))]


def boards():
    return {path.stem: json.loads(path.read_text()) for path in dashboards.FOLDER.iterdir()}


def queries():
    return {
        (name, panel["title"], target["refId"]): target["expr"]
        for name, board in boards().items()
        for panel in board["panels"]
        for target in panel.get("targets", ())
    }


async def test_every_dashboard_query_returns_data_and_counts_the_view_once(stack, cluster, ask):
    fault = {"node": "t4", "kind": "xid", "gpu": 3, "code": 79}
    await ServerClient(stack.info.faults).fetch("/fault", dict, fault)
    await until(lambda: values(ask, "count(gpubus_ready == 1) == 2"))
    quota = elastic("default", 9000, 9000)
    await cluster.api.call("POST", typed(quota)[0].path("default"), quota)
    budget = team("lab", guarantee={"T4": 1}, limit={"T4": 2})
    await cluster.api.call("POST", typed(budget)[0].path(), budget)
    await cluster.create(pod("scraped", on="t4", mem=100))  # A rate needs a call between scrapes.
    empty = queries()
    assert len(empty) > 60

    async def all_have_data():
        for key in list(empty):
            if await values(ask, empty[key]):
                del empty[key]
        return not empty

    with contextlib.suppress(AssertionError):
        await until(all_have_data, every=0.5)
    await all_have_data()
    assert empty == {}

    async def shows(board, title, want):
        async def matches():
            return sorted(await values(ask, queries()[board, title, "A"])) == want

        await until(matches)

    await shows("pipeline", "Ready servers", [2])
    await shows("cluster", "GPUs", [10])
    await shows("cluster", "Failed GPUs", [1])
    await shows("cluster", "By model", [1, 1, 1, 1, 2, 4])
    await shows("cluster", "Waiting pods by reason", [1])
    await shows("cluster", "Use beyond the bookings", [2048])
    await shows("node", "Takes GPU pods", [1])
    await shows("node", "Busy", [20, 70])
    await shows("node", "Stranded", [23034 - 6144])

    (variable,) = (v for v in boards()["node"]["templating"]["list"] if v["name"] == "node")
    series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", filled(variable["query"])).groups()
    assert await ask(f"label/{label}/values", {"match[]": series}) == [
        "large",
        "mixed",
        "t4",
        "v100",
    ]


async def test_the_sample_workload_trips_an_alert_once(ask):
    async def drifting():
        alerts = (await ask("alerts"))["alerts"]
        return [a["labels"] for a in alerts if a["labels"]["alertname"] == "GpubusDrift"]

    (labels,) = await until(drifting)
    assert (labels["node"], labels["kind"]) == ("mixed", "over-share")
    rules = [rule for group in (await ask("rules"))["groups"] for rule in group["rules"]]
    assert [rule["name"] for rule in rules if rule["health"] == "err"] == []


async def kcat(topics, topic):
    """The manual's command for the topic: each record's key and value."""
    manual = (ROOT / "docs" / "formats.md").read_text()
    (line,) = re.findall(rf"^kcat (.* -t gpubus\.{topic} .*)$", manual, re.M)
    line = line.replace("127.0.0.1:9092", topics.address).replace("gpubus", topics.topic_prefix)
    command = [await install.program("kcat", "kafkacat=1.7.1"), *shlex.split(line, comments=True)]
    printed = await asyncio.to_thread(subprocess.check_output, command, text=True, timeout=60)
    return [
        (key, json.loads(value))
        for _, key, value in (r.split(" ", 2) for r in printed.splitlines())
    ]


async def test_kcat_reads_each_topic_and_every_record_fits_its_schema(stack, topics):
    for topic in Topic:
        validator = Draft202012Validator(json.loads((schemas.FOLDER / f"{topic}.json").read_text()))
        for key, value in await until(lambda topic=topic: kcat(topics, topic)):
            validator.validate(value)
            assert key == (KEY if topic is Topic.ACCOUNTS else value["node"] or value["pod"])


async def test_a_pods_life_reaches_the_gpu_hours(cluster, topics):
    brief = {"sim.gpubus.io/run-seconds": "0.2"}
    spec = {"restartPolicy": "Never"}
    await cluster.create(pod("brief", on="t4", percent=10, annotations=brief, spec=spec))

    async def stopped():
        life = [d for _, d in await kcat(topics, Topic.DECISIONS) if d["pod"] == "default/brief"]
        return life[-1:] and life[-1]["kind"] == "stopped" and life

    tenure = [d for d in await until(stopped, every=0.5) if d["started_at"]]
    assert [(d["kind"], d["gpu_share"]) for d in tenure] == [("started", 0.1), ("stopped", 0.1)]
    command = [sys.executable, ROOT / "examples" / "gpu_hours.py", f"--kafka={topics.address}"]
    printed = subprocess.check_output(
        [*command, f"--topic-prefix={topics.topic_prefix}"], text=True, timeout=120
    )
    assert {"default", "research", "serving"} <= {line.split()[0] for line in printed.splitlines()}

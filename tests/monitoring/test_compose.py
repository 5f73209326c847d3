"""docker-compose.yml against the product. test_live.py runs its commands."""

import re
from pathlib import Path

import pytest
import typer
import yaml

from gpubus.cli.main import app
from gpubus.local.broker import Broker
from gpubus.local.commands import agents_command, read_ports, server_command
from gpubus.local.install import KAFKA_VERSION
from gpubus.stack_file import RUN_DIR
from pipeline.bus.settings import KafkaSettings
from pipeline.errors import UsageError
from pipeline.request import DEFAULT_POLICY
from tests.support.compose import compose_services, on_host

OURS = ("control-plane", "server", "agents")


@pytest.fixture(scope="module")
def services():
    return compose_services()


def flags(service):
    return dict(word.split("=", 1) for word in service["command"] if word.startswith("--"))


def test_the_server_and_the_agents_run_what_gpubus_up_runs(services):
    plane = services["control-plane"]
    run_dir = Path(plane["environment"]["GPUBUS_DIR"]) / RUN_DIR
    kafka = KafkaSettings(address=flags(plane)["--kafka"])
    ports = read_ports(flags(plane)["--external-ports"])
    assert services["server"]["command"] == server_command(run_dir, kafka, ports, DEFAULT_POLICY)
    assert services["agents"]["command"] == agents_command(run_dir, kafka, ports)


def test_our_services_share_the_stacks_folder_and_set_only_known_variables(services):
    up = typer.main.get_command(app).commands["up"]
    for name in OURS:
        service = services[name]
        assert service["environment"].keys() <= {parameter.envvar for parameter in up.params}
        mounts = {mount["target"]: mount["source"] for mount in service["volumes"]}
        assert mounts[service["environment"]["GPUBUS_DIR"]] == "stack"
        assert (service["build"]["dockerfile"], service["build"]["target"]) == (
            "deploy/Dockerfile",
            "local",
        )


def test_kafka_has_the_tested_brokers_version_and_settings(services, tmp_path):
    broker = Broker(tmp_path)
    controller = broker.properties["controller.quorum.voters"].removeprefix("1@")
    want = {
        "KAFKA_" + key.upper().replace(".", "_"): value.replace(broker.address, "127.0.0.1:9092")
        .replace(controller, "127.0.0.1:9093")
        .replace(str(tmp_path / "kafka"), "/tmp/kafka-logs")
        for key, value in broker.properties.items()
    }
    given = services["kafka"]["environment"].items()
    assert {key: value.replace("0.0.0.0", "127.0.0.1") for key, value in given} == want
    assert services["kafka"]["image"] == f"apache/kafka:{KAFKA_VERSION}"


def test_images_are_pinned_ports_are_on_loopback_and_services_are_checked(services):
    for name, service in services.items():
        assert "build" in service or re.fullmatch(r"[a-z/]+:v?\d+\.\d+\.\d+", service["image"])
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", ()))
        if name != "network":
            assert (service["network_mode"], "healthcheck" in service) == ("service:network", True)
    published = {port["target"] for port in services["network"]["ports"]}
    _, _, _, relayed, _, _, *target = services["network"]["command"]
    assert published == {3000, 9092, int(relayed), 9090}
    assert target == [flags(services["server"])[name] for name in ("--host", "--port")]


def test_grafana_is_given_the_dashboards_and_our_prometheus(services):
    grafana = services["grafana"]

    def provisioned(kind, key):
        (file,) = on_host(grafana, f"/etc/grafana/provisioning/{kind}").iterdir()
        return yaml.safe_load(file.read_text())[key][0]

    folder = on_host(grafana, provisioned("dashboards", "providers")["options"]["path"])
    assert sorted(path.stem for path in folder.iterdir()) == [
        "cluster",
        "node",
        "pipeline",
        "teams",
    ]
    assert on_host(
        grafana, grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    ).exists()
    listening = flags(services["prometheus"])["--web.listen-address"].replace(
        "0.0.0.0", "127.0.0.1"
    )
    assert provisioned("datasources", "datasources")["url"] == f"http://{listening}"


@pytest.mark.parametrize("text", ["", "8080", "1,1,2", "0,1,2", "1,2,70000", "a,b,c", "1,2,3,4"])
def test_wrong_external_ports_are_refused_with_the_cure(text):
    with pytest.raises(UsageError, match="write it as 8080,8443,8081"):
        read_ports(text)

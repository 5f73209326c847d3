"""What Helm renders and refuses. tests/kubelet/chart installs it."""

import json
import os
import subprocess
import tomllib
from pathlib import Path

import msgspec
import pytest
import typer.main
import yaml

from deploy.chart_files import CHART, chart_files
from gpubus import holder
from gpubus.cli.main import app
from gpubus.local.install import KAFKA_VERSION
from pipeline.kube.selectors import LabelSelector
from tests.chart.helm import EVERYTHING, HelmError, helm, render

ROOT = CHART.parents[1]


def pod_of(objects, kind, name):
    return objects[kind, f"gpubus-{name}"]["spec"]["template"]


def flags_of(objects, kind, name):
    """The container's arguments, as the command reads them."""
    verb, *arguments = pod_of(objects, kind, name)["spec"]["containers"][0]["args"]
    return typer.main.get_command(app).commands[verb].make_context(verb, arguments).params


def test_the_generated_files_are_current():
    stale = [path.name for path, text in chart_files().items() if path.read_text() != text]
    assert stale == [], "run: python -m deploy.chart_files"


async def test_only_a_share_agent_that_checks_its_node_mounts_its_root():
    async def paths(mode, **agent):
        objects = await render({"agent": agent})
        volumes = objects["DaemonSet", f"gpubus-agent-{mode}"]["spec"]["template"]["spec"][
            "volumes"
        ]
        return {volume["hostPath"]["path"] for volume in volumes if "hostPath" in volume} - {
            "/var/lib/gpubus"
        }

    plugins, resources = "/var/lib/kubelet/device-plugins", "/var/lib/kubelet/pod-resources"
    assert await paths("share", kubeletDir="/k0s") == {"/", plugins, "/k0s/pod-resources"}
    assert await paths("share", handover="unchecked") == {plugins, resources}
    assert await paths("observe", driverRoot="/driver") == {resources, "/driver"}
    with pytest.raises(HelmError, match=r"set agent\.handover=auto"):
        await paths("share", handover="unchecked", driverRoot="/driver")


@pytest.mark.parametrize("name", ["agent-share", "agent-observe", "mps"])
async def test_a_pod_that_holds_the_cards_open_leaves_for_a_mig_change_or_when_told(name):
    spec = (await render({"mps": {"enabled": True}}))["DaemonSet", f"gpubus-{name}"]["spec"]
    affinity = spec["template"]["spec"]["affinity"]["nodeAffinity"]
    (term,) = affinity["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
    avoided = {e["key"]: e["values"] for e in term["matchExpressions"] if e["operator"] == "NotIn"}
    assert avoided["gpubus.io/agent"] == ["paused"]
    for operand in ("client", "gpu-feature-discovery"):
        assert "paused-for-mig-change" in avoided[f"nvidia.com/gpu.deploy.{operand}"]


@pytest.mark.parametrize("mode", ["share", "observe"])
async def test_the_liveness_probe_fails_for_an_agent_that_has_stopped_reporting(mode, tmp_path):
    agents = (await render({}))["DaemonSet", f"gpubus-agent-{mode}"]["spec"]["template"]["spec"]
    probe = agents["containers"][0]["livenessProbe"]["exec"]["command"]
    command, status = [w.replace("/var/lib/gpubus", str(tmp_path)) for w in probe], tmp_path / "status"  # fmt: skip
    status.touch()
    assert subprocess.call(command, timeout=60) == 0
    os.utime(status, (0, 0))
    assert subprocess.call(command, timeout=60) != 0


async def test_only_a_share_agent_has_a_holder_which_outlasts_it_and_has_a_limit():
    default = await render({})
    assert "initContainers" not in pod_of(default, "DaemonSet", "agent-observe")["spec"]
    (sidecar,) = pod_of(default, "DaemonSet", "agent-share")["spec"]["initContainers"]
    assert (sidecar["restartPolicy"], sidecar["resources"]["limits"]) == ("Always", {"memory": "128Mi"})  # fmt: skip
    own, agent = holder.parser().parse_args(sidecar["args"]), flags_of(default, "DaemonSet", "agent-share")  # fmt: skip
    assert agent["holder"]
    assert (own.state_dir, own.device_plugin_dir) == (Path(agent["state_dir"]), Path(agent["device_plugin_dir"]))  # fmt: skip


async def test_it_passes_lint_and_names_the_tested_versions():
    await helm("lint", "--strict", CHART)
    objects = await render({}, version="v1.34.2-eks-0a1b2c3")
    images = [
        pod_of(objects, "Deployment", name)["spec"]["containers"][0]["image"]
        for name in ("server", "scheduler", "broker")
    ]
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert images == [
        f"gpubus:{version}",
        "registry.k8s.io/kube-scheduler:v1.34.2",
        f"apache/kafka:{KAFKA_VERSION}",
    ]
    assert ("ResourceQuota", "gpubus-critical-pods") not in objects


async def test_a_token_for_kafka_is_mounted_so_that_it_can_be_renewed():
    external = {"brokers": ["a.invalid:9093"], "sasl": {"mechanism": "OAUTHBEARER", "secret": "t"}}
    objects = await render({"kafka": {"enabled": False, "external": external}})
    for workload in (("Deployment", "server"), ("DaemonSet", "agent-share")):
        spec = pod_of(objects, *workload)["spec"]
        (mount,) = [m for m in spec["containers"][0]["volumeMounts"] if m["name"] == "kafka-token"]
        (secret,) = [v["secret"] for v in spec["volumes"] if v["name"] == "kafka-token"]
        assert (secret["secretName"], secret["items"][0]["path"]) == ("t", "token")
        assert str(flags_of(objects, *workload)["sasl_token_file"]) == f"{mount['mountPath']}/token"
        assert "SASL_PASSWORD" not in json.dumps(spec)


async def test_values_reach_the_commands_unchanged():
    objects = await render(EVERYTHING, namespace="123")
    both = {
        "address": "a.invalid:9093,b.invalid:9093",
        "topic_prefix": "true",
        "tls": True,
        "sasl_mechanism": "SCRAM-SHA-512",
        "gpushare_unit": "MiB",
    }
    wanted = {
        ("Deployment", "server"): both | {"namespace": "123", "policy": "spread", "user_label": "a.b/user", "user_label_accounts": ["system:serviceaccount:a:hub"], "webhook_port": 10250, "shortlist_over": 0, "scheduler_common_name": "a: b", "tls_secret": None, "mirror_namespace": "default", "gpushare_compat": True},
        ("DaemonSet", "agent-share"): both | {"mode": "share", "use_mps": True, "cdi_kind": "nvidia.com/gpu"},
        ("DaemonSet", "agent-observe"): both | {"mode": "observe", "use_mps": False, "cdi_kind": None},
    }  # fmt: skip
    for workload, flags in wanted.items():
        found = flags_of(objects, *workload)
        assert {name: found[name] for name in flags} == flags
    server = pod_of(objects, "Deployment", "server")
    assert server["metadata"]["annotations"] == {"note": "a: {{ b }} #"}
    assert not {"Secret", "CustomResourceDefinition"} & {kind for kind, _ in objects}
    for each in objects.values():
        labels = each["metadata"]["labels"]
        assert labels["app.kubernetes.io/name"] == "gpubus"
        assert labels["app.kubernetes.io/component"] in ("server", "agent", "mps", "scheduler")


async def test_moves_and_evacuations_can_be_turned_off_and_plain_pods_steered():
    values = {"movesPerHour": 0, "evacuationsPerHour": 0, "steerPlainPods": True}
    found = flags_of(await render({"server": values}), "Deployment", "server")
    assert found["evacuations_per_hour"] == 0
    assert (found["moves_per_hour"], found["steer_plain_pods"]) == (0, True)


@pytest.mark.parametrize("default", ["share", "observe"])
async def test_a_node_gets_one_agent_and_mps_only_if_it_shares(default):
    objects = await render({"agent": {"mode": default}, "mps": {"enabled": True}})

    def placed(labels):
        names = []
        for name in ("agent-observe", "agent-share", "mps"):
            affinity = pod_of(objects, "DaemonSet", name)["spec"]["affinity"]["nodeAffinity"]
            (term,) = affinity["requiredDuringSchedulingIgnoredDuringExecution"][
                "nodeSelectorTerms"
            ]
            if msgspec.convert(term, LabelSelector).matches(labels):
                names.append(name)
        return names

    by_mode = {"share": ["agent-share", "mps"], "observe": ["agent-observe"]}
    assert placed({}) == placed({"gpubus.io/mode": "misspelt"}) == by_mode[default]
    assert {mode: placed({"gpubus.io/mode": mode}) for mode in by_mode} == by_mode
    assert placed({"nvidia.com/gpu.deploy.container-toolkit": "paused-for-driver-upgrade"}) == []


async def test_options_that_are_off_leave_no_rights_behind():
    selector = {"nvidia.com/gpu.present": None, "pool": "gpu"}
    objects = await render({"mirror": {"enabled": False}, "agent": {"nodeSelector": selector}})
    rules = [rule for (_, name), each in objects.items() if name != "gpubus-kafka" for rule in each.get("rules", ())]  # fmt: skip
    rights = json.dumps([rule for rule in rules if rule.get("resources") != ["logins"]])
    assert [word for word in ("gpunodes", "delete", "*") if word in rights] == []
    nodes = pod_of(objects, "DaemonSet", "agent-share")["spec"]["nodeSelector"]
    assert nodes == {"kubernetes.io/os": "linux", "pool": "gpu"}


@pytest.mark.parametrize(
    ("rbac", "wanted"),
    [
        ({}, ["create logins", "get mutatingwebhookconfigurations", "get services/proxy"]),
        pytest.param({"selfService": None}, ["create logins", "get mutatingwebhookconfigurations", "get services/proxy"], id="an older release's values"),
        ({"selfService": False}, ["get mutatingwebhookconfigurations"]),
        ({"publicDiscovery": False}, []),
    ],
)  # fmt: skip
async def test_what_everybody_may_do(rbac, wanted):
    objects, everybody = (
        await render({"rbac": rbac}),
        {"kind": "Group", "name": "system:authenticated"},
    )
    roles = [each["roleRef"] for each in objects.values() if everybody in each.get("subjects", ())]
    rules = [rule for role in roles for rule in objects[role["kind"], role["name"]]["rules"]]
    assert sorted(" ".join([*rule["verbs"], *rule["resources"]]) for rule in rules) == wanted


async def test_the_network_policy_lets_just_its_clients_reach_the_broker():
    objects = await render({"mps": {"enabled": True}})
    (rule,) = objects["NetworkPolicy", "gpubus-broker"]["spec"]["ingress"]
    (port,) = pod_of(objects, "Deployment", "broker")["spec"]["containers"][0]["ports"]
    assert rule["ports"] == [{"port": port["containerPort"]}]
    admitted = {
        name
        for (kind, name), each in objects.items()
        for peer in rule["from"]
        if kind in ("Deployment", "DaemonSet")
        and peer["podSelector"]["matchLabels"].items() <= each["spec"]["template"]["metadata"]["labels"].items()
    }  # fmt: skip
    assert admitted == {
        "gpubus-kafka",
        "gpubus-server",
        "gpubus-agent-share",
        "gpubus-agent-observe",
    }


async def test_monitoring_carries_the_projects_alerts_and_dashboards():
    on = {"enabled": True, "labels": {"release": "prom"}}
    objects = await render({"serviceMonitor": on, "prometheusRule": on, "dashboards": on})
    alerts = yaml.safe_load((ROOT / "deploy/prometheus/alerts.yaml").read_text())
    assert objects["PrometheusRule", "gpubus"]["spec"] == alerts
    boards = sorted(path.read_text() for path in ROOT.glob("deploy/grafana/dashboards/*.json"))
    assert sorted(objects["ConfigMap", "gpubus-dashboards"]["data"].values()) == boards != []
    monitor, service = objects["ServiceMonitor", "gpubus"], objects["Service", "gpubus"]
    assert monitor["metadata"]["labels"]["release"] == "prom"
    assert (
        monitor["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    )
    assert monitor["spec"]["endpoints"][0]["port"] in [p["name"] for p in service["spec"]["ports"]]


EXTERNAL = "kafka.enabled=false,kafka.external.brokers={a:1}"
REFUSED = {
    "agnet.mode=share": "additional properties 'agnet' not allowed",
    "kafka.external.tls.ca=x": "'/kafka/external/tls': additional properties 'ca' not allowed",
    "agent.mode=both": "must be one of 'share', 'observe'",
    "image.repository=gpubus:1": "'/image/repository'",
    "kafka.enabled=false,kafka.external.brokers={a}": "'/kafka/external/brokers/0'",
    "rbac.viewers[0].kind=ServiceAccount,rbac.viewers[0].name=a": "missing property 'namespace'",
    "kafka.external.brokers={a:1}": "set kafka.enabled=false",
    "kafka.enabled=false": "list yours in kafka.external.brokers",
    f"{EXTERNAL},kafka.persistence.existingClaim=a": "clear kafka.persistence.existingClaim",
    f"{EXTERNAL},kafka.external.tls.caSecret=a": "set kafka.external.tls.enabled=true",
    "server.userLabelAccounts={hub}": "set server.userLabel",
    f"{EXTERNAL},kafka.external.sasl.mechanism=PLAIN": "SASL is only partly set",
    "tls.serverSecret=a": "give both tls.serverSecret and tls.schedulerSecret",
    "tls.schedulerCommonName=a": "is for supplied certificates",
    "mirror.enabled=false,mirror.namespace=a": "set mirror.enabled=true",
    "server.tlsPort=8080": "choose another",
    "server.leaderLeaseSeconds=7": "at least 3 more than server.bindDeadlineSeconds",
}


@pytest.mark.parametrize(("setting", "words"), REFUSED.items(), ids=list(REFUSED))
async def test_a_wrong_value_is_refused_with_its_cause(setting, words):
    with pytest.raises(HelmError) as caught:
        await helm("template", "gpubus", CHART, f"--set={setting}")
    assert words in str(caught.value)

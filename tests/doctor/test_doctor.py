"""`gpubus doctor` on an install with one fault planted at a time, in a real API server."""

import contextlib
import json
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import msgspec
import pytest
import yaml
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from consumers.extender.admission import webhook_configuration
from consumers.security.authority import client_data, server_data
from gpubus.client.discovery import Access
from gpubus.client.server import DeniedError
from gpubus.doctor.evidence import Workload, gather
from gpubus.doctor.report import draw_findings, examine
from gpubus.local.process import HOST, free_port
from gpubus.render.grid import Page, text_console
from gpubus.scheduler_config import scheduler_config
from gpubus.server import serve
from gpubus.server_settings import ServerSettings, WebhookSettings
from pipeline.bus.kafka import KafkaBus
from pipeline.device_classes import DeviceClass
from pipeline.errors import GpubusError
from pipeline.kube.client import ApiError
from pipeline.kube.webhooks import REGISTRATION, WEBHOOKS, probe_webhook
from pipeline.topics import Topic, initial_config
from tests.support.cluster import PODS, binding
from tests.support.manifests import pod
from tests.support.servers import background, until
from tests.support.service import node, service


@pytest.fixture
async def install(plane, api, tmp_path):
    webhook = WebhookSettings(free_port(), plane.cert_file, plane.key_file)
    config = tmp_path / "scheduler.yaml"
    async with service(plane, api, [node("a", 16384)], webhook=webhook) as cluster:
        config.write_text(yaml.safe_dump(scheduler_config(cluster.server, "kubeconfig")))
        address = {
            "url": f"https://{HOST}:{webhook.port}/admit",
            "caBundle": plane.cert_file.read_bytes(),
        }
        await api.call("POST", WEBHOOKS, webhook_configuration(address))
        await until(lambda: probe_webhook(api))
        cluster.evidence = lambda: gather(
            Access(cluster.server, plane.kubeconfig, tmp_path), config
        )
        try:
            yield cluster
        finally:
            await unregister(api)


async def unregister(api):
    async def unused():
        with contextlib.suppress(ApiError):
            await api.call("DELETE", REGISTRATION)
        with contextlib.suppress(ApiError):
            return not await probe_webhook(api)

    await until(unused)


def problems(evidence, level="problem"):
    found = [each for each in examine(evidence) if each.level == level]
    assert all(each.cure for each in found if level in ("problem", "warning"))
    return {each.check: f"{each.text}: {each.cure}" for each in found}


async def test_faults_in_the_cluster(install, api, capsys):
    healthy = await install.evidence()
    assert (problems(healthy), problems(healthy, "unchecked")) == ({}, {})
    assert problems(healthy, "warning").keys() == {"guards"}
    assert "a: only eviction protects a share" in problems(healthy, "ok")["protection"]
    bare = [msgspec.structs.replace(each, protection="none") for each in healthy.gpu_nodes]
    assert "nothing protects" in problems(replace(healthy, gpu_nodes=bare), "warning")["protection"]

    [alive] = healthy.gpu_nodes
    for pods, level, words in (((), "warning", "No pod is on it"), (("ml/x",), "problem", "ml/x")):
        dead = msgspec.structs.replace(alive.gpus[0], healthy=False, fault="Xid 79", pods=pods)
        evidence = replace(healthy, gpu_nodes=[msgspec.structs.replace(alive, gpus=[dead])])
        assert "GPU 0 of a has failed: Xid 79" in (found := problems(evidence, level)["cards"])
        assert words in found

    rival = pod("nvidia-device-plugin-daemonset-x1", spec={"nodeName": "a"})
    owner = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "d", "uid": "u"}
    rival["metadata"]["ownerReferences"] = [owner]
    crashing = pod("gpubus-agent-x2", spec={"nodeName": "b"})
    labels = {"app.kubernetes.io/name": "gpubus", "app.kubernetes.io/component": "agent"}
    crashing["metadata"]["labels"] = labels
    await install.create(rival, crashing)
    last = {"terminated": {"exitCode": 1, "message": "starting\ngpubus: [bold]no driver\n"}}
    state = {"name": "main", "image": "none", "imageID": "", "ready": False, "restartCount": 3}
    status = {"status": {"containerStatuses": [state | {"lastState": last}]}}
    await api.call("PATCH", f"{PODS}/gpubus-agent-x2/status", status)
    await api.call(
        "POST",
        "/api/v1/nodes",
        {"metadata": {"name": "b", "labels": {"nvidia.com/gpu.present": "true"}}},
    )
    hooks = json.loads(await api.call("GET", REGISTRATION))["webhooks"]
    hooks[0]["clientConfig"]["url"] = f"https://{HOST}:{free_port()}/admit"
    await api.call("PATCH", REGISTRATION, {"webhooks": hooks})

    async def with_a_dead_webhook():
        evidence = await install.evidence()
        return isinstance(evidence.routed, ApiError) and evidence

    evidence = await until(with_a_dead_webhook)
    found = problems(evidence)
    assert found.keys() == {"server", "plugins", "webhook"}
    assert "agent not ready: gpubus-agent-x2 (gpubus: [bold]no driver)" in found["server"]
    assert (
        "default/nvidia-device-plugin-daemonset hands out the same cards on a" in found["plugins"]
    )
    assert "no GPU pod can be created" in found["webhook"]
    assert "no agent has reported for b" in problems(evidence, "warning")["leases"]
    draw_findings(page := Page(text_console()), examine(evidence))
    page.print()
    printed = capsys.readouterr().out
    assert "[bold]" in printed
    assert max(map(len, printed.splitlines())) <= 80

    await unregister(api)
    assert "gpubus is missing" in problems(await install.evidence())["webhook"]


def edited(old, new):
    def plant(evidence):
        assert old in evidence.scheduler_config
        return replace(evidence, scheduler_config=evidence.scheduler_config.replace(old, new))

    return plant


def status(**fields):
    return lambda e: replace(e, status=msgspec.structs.replace(e.status, **fields))


def silent_node(evidence):
    return replace(
        evidence,
        gpu_nodes=[msgspec.structs.replace(evidence.gpu_nodes[0], refusal="GPU agent is silent")],
    )


def foreign_scheduler(evidence):
    now = datetime.now(UTC)
    pair = client_data({}, server_data({}, [HOST], now), "gpubus-scheduler", now)
    return replace(evidence, scheduler_certificate=pair["tls.crt"])


PLANTED = [
    (edited("ignorable: false", "ignorable: true"), "scheduler", "set ignorable: false"),
    (edited("bindVerb", "bindverb"), "scheduler", "bindVerb"),
    (edited("schedulerName: gpubus", "schedulerName: x"), "scheduler", "add schedulerName"),
    (edited("Score: 100", "Score: 0"), "scheduler", "percentageOfNodesToScore: 100"),
    (edited("name: aliyun.com/gpu-mem", "name: x"), "scheduler", "does not leave aliyun.com/gpu-mem"),
    (edited("75s", "9500ms"), "scheduler", "httpTimeout"),
    (edited("profiles:", "profiles: ["), "scheduler", "cannot be read"),
    (lambda e: replace(e, scheduler_alive=False), "scheduler", "nothing renews"),
    (lambda e: replace(e, scheduler_alive=ApiError("gone", 404)), "scheduler", "nothing renews"),
    (status(checks_callers=True), "scheduler", "no certificate"),
    (status(checks_callers=True), "guards", "forging"),
    (status(has_leader=False), "server", "no server is the leader"),
    (status(waiting_for=["the pod list"]), "server", "waiting for the pod list"),
    (status(bus_blind_seconds=60), "topics", "for 60 s"),
    (status(topic_problem="topic t is wrong; set x"), "topics", "topic t is wrong: set x"),
    (status(certificate_seconds_left={"server": -1}), "certificates", "server's certificate has expired"),
    (lambda e: replace(e, now=e.now + timedelta(days=4000).total_seconds()), "certificates", "authority's certificate has expired"),
    (foreign_scheduler, "certificates", "another authority"),
    (silent_node, "leases", "a: GPU agent is silent"),
    (lambda e: replace(e, gpu_nodes=[]), "leases", "no agent has reported"),
    (lambda e: replace(e, routed=False), "webhook", "not routed"),
]  # fmt: skip


async def test_each_fault_gets_its_cure_and_what_cannot_be_read_is_never_ok(install):
    healthy = await install.evidence()
    for plant, check, words in PLANTED:
        assert words in problems(plant(healthy)).get(check, ""), words
    released = edited("75s", "15s")(healthy)
    assert "gang's members" in problems(released, "warning")["scheduler"]
    assert "scheduler" not in problems(released)
    ours = {"app.kubernetes.io/name": "gpubus", "app.kubernetes.io/component": "scheduler"}
    for tag, warned in {"v1.32.9": True, "v1.33.0": False, "v1.36.0": True, "own": False}.items():
        spec = {"containers": [{"image": f"registry.invalid:5000/kube-scheduler:{tag}"}]}
        found = msgspec.convert(
            {"metadata": {"labels": ours}, "spec": spec, "status": {}}, Workload
        )
        skewed = replace(healthy, workloads=[found], version="v1.34.2-eks-1")
        assert ("does not suit" in problems(skewed, "warning").get("scheduler", "")) == warned
    short = status(accounts_problem="topic t is kept for 7 days; set y")(healthy)
    assert "will lack that time: set y" in problems(short, "warning")["topics"]
    for volume, warned in {"emptyDir": True, "persistentVolumeClaim": False}.items():
        metadata = {"labels": ours | {"app.kubernetes.io/component": "broker"}}
        broker = {
            "metadata": metadata,
            "spec": {"volumes": [{"name": "data", volume: {}}]},
            "status": {},
        }
        found = problems(replace(healthy, workloads=[msgspec.convert(broker, Workload)]), "warning")
        assert ("kafka.persistence.enabled" in found.get("topics", "")) == warned
    denied = dict.fromkeys(vars(healthy).keys() - {"now"}, GpubusError("denied"))
    levels = {(each.check, each.level) for each in examine(replace(healthy, **denied))}
    assert {level for _, level in levels} == {"problem", "unchecked"}
    assert len({check for check, _ in levels}) == 10
    forbidden = dict.fromkeys(denied, DeniedError("you may not"))
    assert {each.level for each in examine(replace(healthy, **forbidden))} == {"unchecked"}


async def test_a_topic_that_was_changed_under_a_running_server(
    plane, api, kafka_settings, tmp_path
):
    settings = ServerSettings(kubeconfig=plane.kubeconfig, port=free_port())
    access = Access(f"http://{HOST}:{settings.port}", plane.kubeconfig, tmp_path)
    name = kafka_settings.topic_name(Topic.GPUS)

    async def verdict(level):
        return problems(await gather(access, None), level).get("topics")

    async with (
        contextlib.aclosing(KafkaBus(kafka_settings)) as bus,
        background(serve(settings, bus)),
    ):
        await until(lambda: verdict("ok"))
        admin = AIOKafkaAdminClient(bootstrap_servers=kafka_settings.address)
        try:
            await admin.start()
            configs = initial_config(Topic.GPUS) | {"cleanup.policy": "delete"}
            await admin.alter_configs([ConfigResource(ConfigResourceType.TOPIC, name, configs)])
        finally:
            await admin.close()
        assert "set cleanup.policy=compact" in await until(lambda: verdict("problem"))


async def test_plain_pods_that_starve_free_cards_of_cpu_are_named(plane, api, tmp_path):
    async with service(plane, api, [node("a", 16384, 16384, cpu=8)]) as cluster:

        async def advice():
            evidence = await gather(Access(cluster.server, plane.kubeconfig, tmp_path), None)
            return problems(evidence, "warning").get("plain pods")

        (created,) = await cluster.create(pod("train", gpu=1, cpu=4))
        assert await cluster.verb("bind", binding(created, "a")) == {"Error": ""}
        assert await advice() is None
        await cluster.create(pod("web", cpu=4, spec={"nodeName": "a"}))
        assert await until(advice) == (
            "pods without GPUs hold the CPU that free cards need on a: "
            "set server.steerPlainPods, or --steer-plain-pods"
        )


async def test_a_device_class_beside_share_nodes_that_list_no_sizes(install):
    nvidias = {"metadata": {"name": "gpu.nvidia.com"}, "spec": {"extendedResourceName": "nvidia.com/gpu"}}  # fmt: skip
    classes = [msgspec.convert(nvidias, DeviceClass)]
    evidence = replace(await install.evidence(), device_classes=classes, version="v1.36.1")
    found = problems(evidence)["scheduler"]
    assert "gpu.nvidia.com has extendedResourceName: nvidia.com/gpu" in found
    assert "patch nodes/status" in found

    evidence.nodes[0].status.allocatable["nvidia.com/gpumem"] = "1P"
    assert "scheduler" not in problems(evidence) | problems(evidence, "warning")
    older = problems(replace(evidence, version="v1.34.3"), "warning")["scheduler"]
    assert "starts no GPU pod with a claim" in older

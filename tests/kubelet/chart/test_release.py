"""The tests share one release, which only the last of them changes for good."""

import asyncio
import contextlib
import json
import re
import ssl
from datetime import UTC, datetime, timedelta

import aiohttp
import pytest
import yaml

from consumers.compat.crds import GROUP
from consumers.security.authority import client_data, server_data
from deploy.chart_files import CHART
from pipeline.assignment import ASSIGNMENT_ANNOTATION, CLAIM_ANNOTATION
from pipeline.bus.settings import KafkaSettings
from pipeline.inherited import MARKS as INHERITED_MARKS
from pipeline.kube.client import ApiError, KubeClient
from tests.chart.helm import EVERYTHING, HelmError, helm, render
from tests.kubelet.chart.release import APPS, CORE, NAMESPACE, VALUES
from tests.kubelet.chart.stream import stream_of_pods
from tests.kubelet.pods import UUIDS, booking
from tests.kubelet.rig.agent import CARD_MIB, NODE
from tests.kubelet.rig.network import endpoints
from tests.kubelet.rig.node import KAFKA_LOGIN
from tests.support.cluster import PODS, assignment
from tests.support.manifests import pod
from tests.support.servers import until

HOST = f"gpubus.{NAMESPACE}.svc"
RBAC = "/apis/rbac.authorization.k8s.io/v1"
DRY = {"params": {"dryRun": "All"}}
QUICK = {"terminationGracePeriodSeconds": 1}
BROKER = f"gpubus-broker.{NAMESPACE}.svc:9093"
_LIST_TOPICS = """
import asyncio, json, sys
from pipeline.bus.base import BusError
from pipeline.bus.kafka_client import admin_call
from pipeline.bus.settings import KafkaSettings

async def main():
    try:
        async with admin_call(KafkaSettings(**json.loads(sys.argv[1])), 20) as admin:
            print(*await admin.list_topics())
    except BusError:
        print("refused")

asyncio.run(main())
"""


async def run(pods, name, spec=None, **options):
    """What the container got, once the chart's scheduler and agent have started it."""
    await pods.create(pod(name, spec=QUICK | (spec or {}), **options))
    (started,) = await until(lambda: pods.starts(name))
    (share,) = assignment(await pods.pod(name))["containers"]["main"]
    assert started.devices == share["uuid"]
    return started.env


async def test_a_pod_gets_its_share_and_every_writer_has_its_rights(release, pods):
    node, one_card = f"/api/v1/nodes/{NODE}", {"nvidia.com/use-gpuuuid": UUIDS[0]}
    labels = {"nos.nebuly.com/gpu-partitioning": "mps"}
    await release.call("PATCH", node, {"metadata": {"labels": labels}})
    high = {"metadata": {"name": "high"}, "value": 100}
    await release.call("POST", "/apis/scheduling.k8s.io/v1/priorityclasses", high)

    env = await run(pods, "low", annotations=one_card, gpushare=20)
    assert env["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] == f"{UUIDS[0]}=20480M"
    await run(pods, "high", {"priorityClassName": "high"}, annotations=one_card, gpushare=24)
    staying = [each for each in await pods.items() if "deletionTimestamp" not in each["metadata"]]
    assert [each["metadata"]["name"] for each in staying] == ["high"]

    async def written():
        found = await release.call("GET", node)
        mirrored = await pods.items(f"/apis/{GROUP}/v1/namespaces/{NAMESPACE}/gpupods")
        return (
            found["metadata"]["annotations"].get("nos.nebuly.com/status-gpu-0-24gb-used") == "1"
            and found["status"]["capacity"].get("aliyun.com/gpu-mem") == str(2 * CARD_MIB // 1024)
            and [each["spec"]["pod_name"] for each in mirrored] == ["high"]
        )

    await until(written)
    rarer = [
        ("create", "pods/eviction"),
        ("create", "events"),
        ("list", "poddisruptionbudgets"),
        ("list", "deviceclasses"),
    ]
    await until(
        lambda: {("gpubus-server", *each) for each in rarer} <= release.rig.plane.calls("allow")
    )
    await release.call("PATCH", node, {"metadata": {"labels": dict.fromkeys(labels)}})


async def test_a_refused_pod_is_evicted_with_its_cause_and_costs_its_job_no_retry(release, pods):
    jobs = "/apis/batch/v1/namespaces/default/jobs"
    # It waits for ever, so the test can bind it with no booking.
    spec = pod(gpu=1, mem=CARD_MIB + 1, spec=QUICK | {"restartPolicy": "Never"})["spec"]
    job = {"metadata": {"name": "job"}, "spec": {"backoffLimit": 0, "template": {"spec": spec}}}
    await release.call("POST", jobs, job)
    (first,) = await until(pods.items)
    name = first["metadata"]["name"]
    await pods.bind(name)

    async def replaced():
        names = [each["metadata"]["name"] for each in await pods.items()]
        events = await pods.items("/api/v1/namespaces/default/events")
        return names and name not in names and [e for e in events if e["reason"] == "GPURefused"]

    try:
        (event,) = await until(replaced, every=0.3)
        assert "the pod has no GPU booking" in event["message"]
        assert "failed" not in (await release.call("GET", f"{jobs}/job"))["status"]
    finally:
        await release.call("DELETE", f"{jobs}/job", {"propagationPolicy": "Background"})


async def test_a_viewer_reads_with_a_kubeconfig_alone_and_a_stranger_does_not(release):
    viewer = await release.kubeconfig_of("viewer")

    async def listed():  # The servers may still be reading the bus.
        status, text = await release.gpubus(viewer, "top", "node", "-o", "json")
        return status == 0 and json.loads(text)["items"]

    assert [gpu["uuid"] for gpu in (await until(listed))[0]["gpus"]] == UUIDS[:2]

    wish = release.rig.folder / "wish.yaml"
    wish.write_text(yaml.safe_dump(pod("wish", gpu=1)))
    status, text = await release.gpubus(viewer, "plan", "-f", str(wish))
    assert (status, NODE in text) == (0, True), text

    status, text = await release.gpubus(await release.kubeconfig_of("stranger"), "top", "node")
    assert (status, "may list pods in no namespace" in text) == (1, True), text
    binding = {
        "metadata": {"name": "researcher"},
        "roleRef": {"kind": "ClusterRole", "name": "gpubus-workloads"},
        "subjects": [{"kind": "ServiceAccount", "name": "researcher", "namespace": "default"}],
    }
    bindings = "/apis/rbac.authorization.k8s.io/v1/namespaces/default/rolebindings"
    await release.call("POST", bindings, binding)
    tenant = await release.kubeconfig_of("researcher")

    async def served():
        return (await release.gpubus(tenant, "queue", "-n", "default"))[0] == 0

    await until(served)
    status, text = await release.gpubus(tenant, "plan", "-f", str(wish))
    assert status == 1, text

    async with KubeClient.connect(viewer) as api:
        for account in (f"{CORE}/serviceaccounts/gpubus-server", "/api/v1/namespaces/default/serviceaccounts/gpubus-viewer"):  # fmt: skip
            with pytest.raises(ApiError, match="403"):
                await api.call("POST", f"{account}/token", {"spec": {}})


async def test_the_doctor_finds_nothing_wrong(release):
    async def healthy():  # The agent's first heartbeat can follow the rollout.
        _, text = await release.gpubus(release.rig.plane.kubeconfig, "doctor", "-o", "json")
        print(text)
        findings = json.JSONDecoder().raw_decode(text)[0]["items"]
        # In the sandbox's own PID namespace the agent cannot tell whose memory is whose.
        return {each["level"] for each in findings if each["check"] != "protection"} == {"ok"}

    await until(healthy)


async def broker_settings(release, secret):
    """To reach the broker with the pair in that Secret, if any."""
    folder = release.rig.folder
    (folder / "ca.crt").write_bytes((await release.secret("gpubus-broker-login"))["ca.crt"])
    if secret:
        pair = await release.secret(secret)
        (folder / "pair").write_bytes(pair["tls.crt"] + pair["tls.key"])
    return KafkaSettings(address=BROKER, ca_file=folder / "ca.crt", cert_file=secret and folder / "pair")  # fmt: skip


async def topics_from_a_pod(release, settings):
    flags = {"address": settings.address, "ca_file": settings.ca_file, "cert_file": settings.cert_file}  # fmt: skip
    return await release.in_a_pod(_LIST_TOPICS, json.dumps(flags, default=str))


async def test_the_broker_answers_only_its_own_login(release):
    assert "gpubus.accounts" in await topics_from_a_pod(release, await broker_settings(release, "gpubus-broker-login"))  # fmt: skip
    for secret in (None, "gpubus-tls-scheduler"):
        assert await topics_from_a_pod(release, await broker_settings(release, secret)) == "refused"
    for address in (BROKER, f"gpubus-kafka.{NAMESPACE}.svc:9092"):
        assert await topics_from_a_pod(release, KafkaSettings(address=address)) == "refused"


async def test_metrics_are_refused_to_a_pod_without_the_right(release, pods):
    trusting = ssl.create_default_context(cadata=(await release.secret("gpubus-tls"))["ca.crt"].decode())  # fmt: skip

    async def status(url, account=None):
        config = account and yaml.safe_load((await release.kubeconfig_of(account)).read_text())
        headers = {"Authorization": f"Bearer {config['users'][0]['user']['token']}"} if config else {}  # fmt: skip
        name = {"ssl": trusting, "server_hostname": HOST} if url.startswith("https") else {}
        async with aiohttp.ClientSession() as session, session.get(f"{url}/metrics", headers=headers, **name) as reply:  # fmt: skip
            return reply.status

    for address, port in await endpoints(pods.api, NAMESPACE, "gpubus", "https"):
        assert await status(f"http://{address}:8080") == 403
        found = [await status(f"https://{address}:{port}", who) for who in (None, "stranger", "scraper")]  # fmt: skip
        assert found == [401, 403, 200]


async def test_a_viewer_exports_the_accounts_and_only_an_accountant_imports(release):
    file, viewer = str(release.rig.folder / "accounts.gz"), await release.kubeconfig_of("viewer")
    status, text = await release.gpubus(viewer, "accounts", "export", file)
    assert status == 0, text
    status, text = await release.gpubus(viewer, "accounts", "import", file)
    assert (status, "gpubus-accountant" in text) == (1, True), text
    await release.kubectl("-n", NAMESPACE, "create", "rolebinding", "a", "--role=gpubus-accountant", "--serviceaccount=default:accountant")  # fmt: skip
    status, text = await release.gpubus(await release.kubeconfig_of("accountant"), "accounts", "import", file)  # fmt: skip
    assert status == 0, text


async def test_the_brokers_certificate_is_renewed_with_no_restart(release, pods):
    (before,) = await release.own_pods("broker")
    old = await release.secret("gpubus-broker-tls")
    aged = server_data(old | {"tls.crt": b""}, [BROKER.partition(":")[0]], datetime.now(UTC) - timedelta(days=300))  # fmt: skip
    await release.call("PATCH", f"{CORE}/secrets/gpubus-broker-tls", {"data": {key: aged[key] for key in ("tls.crt", "tls.key")}})  # fmt: skip

    async def served_anew():
        await release.refresh_secrets()
        ((address, port),) = await endpoints(pods.api, NAMESPACE, "gpubus-broker", "kafka")
        context = (await broker_settings(release, "gpubus-broker-login")).client_options()["ssl_context"]  # fmt: skip
        _, writer = await asyncio.open_connection(address, port, ssl=context, server_hostname=BROKER.partition(":")[0])  # fmt: skip
        served = ssl.DER_cert_to_PEM_cert(writer.get_extra_info("ssl_object").getpeercert(True)).encode()  # fmt: skip
        writer.close()
        return served == (await release.secret("gpubus-broker-tls"))["tls.crt"] != old["tls.crt"]

    await until(served_anew, every=1)
    (after,) = await release.own_pods("broker")
    assert after["status"]["containerStatuses"] == before["status"]["containerStatuses"]


async def test_only_the_schedulers_certificate_binds_on_either_server(release, pods, tmp_path):
    pair = await release.secret("gpubus-tls-scheduler")
    (tmp_path / "pair").write_bytes(pair["tls.crt"] + pair["tls.key"])
    nobody, scheduler = (ssl.create_default_context(cadata=pair["ca.crt"].decode()) for _ in "12")
    scheduler.load_cert_chain(tmp_path / "pair")
    servers = await endpoints(pods.api, NAMESPACE, "gpubus", "https")
    assert len(servers) == 2

    async def bind(created, url, **options):
        meta, timeout = created["metadata"], aiohttp.ClientTimeout(total=30)
        body = {"PodName": meta["name"], "PodNamespace": "default", "PodUID": meta["uid"], "Node": NODE}  # fmt: skip
        async with (
            aiohttp.ClientSession(timeout=timeout) as session,
            session.post(f"{url}/bind", json=body, **options) as reply,
        ):
            return reply.status

    viewer = await release.kubeconfig_of("viewer")
    for number, (address, port) in enumerate(servers):
        # The scheduler cannot place it, so only these calls could.
        (created,) = await pods.create(pod(f"p{number}", spec=QUICK, on="nowhere", gpu=1, mem=1024))  # fmt: skip
        url = f"https://{address}:{port}"
        assert await bind(created, url, ssl=nobody, server_hostname=HOST) == 401
        assert await bind(created, f"http://{address}:8080") == 404
        async with KubeClient.connect(viewer) as api:
            with pytest.raises(ApiError, match="401"):
                await api.call("POST", f"{CORE}/services/https:gpubus:443/proxy/bind", {})
        assert await pods.node_of(f"p{number}") is None

        async def bound(created=created, url=url):
            assert await bind(created, url, ssl=scheduler, server_hostname=HOST) == 200
            return await pods.node_of(created["metadata"]["name"])

        await until(bound)


async def test_a_tenant_cannot_forge_an_assignment(release, pods):
    """This tenant may do anything to the pods of its namespace, even bind them."""
    rule = {"apiGroups": [""], "resources": ["pods", "pods/status", "pods/binding", "bindings"], "verbs": ["*"]}  # fmt: skip
    named, subject = {"metadata": {"name": "tenant"}}, {"kind": "ServiceAccount", "name": "tenant"}
    grant = {"roleRef": {"kind": "Role", "name": "tenant"}, "subjects": [subject]}
    await release.call("POST", f"{RBAC}/namespaces/default/roles", named | {"rules": [rule]})
    await release.call("POST", f"{RBAC}/namespaces/default/rolebindings", named | grant)
    await run(pods, "booked", gpu=1, mem=1024)
    await pods.create(pod("waiting", spec={"schedulerName": "nobody"}))

    def ways(annotations):
        edit = {"metadata": {"annotations": annotations}}
        binding = {"metadata": {"name": "waiting", "annotations": annotations}, "target": {"name": NODE}}  # fmt: skip
        return [
            ("POST", PODS, pod("new", annotations=annotations)),
            ("POST", PODS, pod("new", annotations=annotations, gpu=1)),
            *(("PATCH", f"{PODS}/{path}", edit) for path in ("waiting", "waiting/status", "booked", "booked/status")),
            ("POST", f"{PODS}/waiting/binding", binding),
            ("POST", "/api/v1/namespaces/default/bindings", binding),
        ]  # fmt: skip

    forged = booking(main=(0, CARD_MIB))
    removals = [
        ("PATCH", f"{PODS}/{path}", {"metadata": {"annotations": annotations}})
        for path in ("booked", "booked/status")
        for annotations in (None, {ASSIGNMENT_ANNOTATION: None}, {ASSIGNMENT_ANNOTATION: ""})
    ]
    async with KubeClient.connect(await release.kubeconfig_of("tenant")) as tenant:

        async def granted():
            with contextlib.suppress(ApiError):
                return await tenant.call("GET", PODS)

        await until(granted)
        for call in [*ways({}), *ways({"gpubus.io/other": "x"})]:
            await tenant.call(*call, **DRY)
        for call in [
            *ways(forged),
            *ways({CLAIM_ANNOTATION: NODE}),
            *ways({"gpubus.io/gang-plan": "{}"}),
            *ways({"gpubus.io/gang-eviction": "{}"}),
            *ways({"gpubus.io/ungated-at": "1"}),
            *ways({"gpubus.io/evicting": "{}"}),
            *ways({"gpubus.io/kept-age": "{}"}),
            *removals,
        ]:
            with pytest.raises(ApiError, match=r"403.*only gpubus may set, change or remove"):
                await tenant.call(*call)
        for mark in INHERITED_MARKS:
            edit = {"metadata": {"annotations": {mark: "1"}}}
            await tenant.call("PATCH", f"{PODS}/waiting", edit, **DRY)
            with pytest.raises(ApiError, match=r"403.*says which card a bound pod has"):
                await tenant.call(
                    "PATCH", f"{PODS}/booked", {"metadata": {"annotations": {mark: "7"}}}
                )
        await tenant.call("DELETE", f"{PODS}/booked")


async def test_the_api_server_accepts_the_other_choices(release):
    """And all but the pods of the GPU nodes meet the restricted Pod Security Standard."""
    labels = {"pod-security.kubernetes.io/warn": "restricted"}
    await release.call(
        "POST", "/api/v1/namespaces", {"metadata": {"name": "123", "labels": labels}}
    )
    durable = {"kafka": {"persistence": {"enabled": True, "storageClass": "123"}}}
    for values, on_nodes in ((EVERYTHING, 3), (durable, 2)):
        objects = await render(values, namespace="123", version="v1.34.1-gke.1")
        output = await release.apply_dry(objects.values())
        assert output.count("(server dry run)") == len(objects)
        warnings = [line for line in output.splitlines() if line.startswith("Warning")]
        assert [line for line in warnings if "hostPID=true" not in line] == []
        assert len(warnings) == on_nodes


async def test_share_mode_is_not_installed_beside_another_plugin(release):
    path, labels = "/apis/apps/v1/namespaces/default/daemonsets", {"app": "plugin"}
    template = {"metadata": {"labels": labels}, "spec": pod(spec=QUICK)["spec"]}
    spec = {"selector": {"matchLabels": labels}, "template": template}
    await release.call("POST", path, {"metadata": {"name": "nvidia-device-plugin-daemonset"}, "spec": spec})  # fmt: skip

    async def running():
        return (await release.call("GET", path))["items"][0]["status"]["numberReady"]

    await until(running)
    install = ("install", "again", CHART, "--dry-run=server", "--take-ownership")
    with pytest.raises(HelmError, match=r"runs on 1 node.*set agent\.mode=observe"):
        await helm(*install, kubeconfig=release.rig.plane.kubeconfig)
    await helm(*install, "--set=agent.mode=observe", kubeconfig=release.rig.plane.kubeconfig)
    await release.call("DELETE", path)


async def test_a_missing_runtime_class_stops_the_install(release):
    install = ("install", "again", CHART, "--dry-run=server", "--take-ownership")
    values = {"agent": {"mode": "observe", "runtimeClassName": "other"}}
    with pytest.raises(HelmError, match="the RuntimeClass other does not exist; create it"):
        await helm(*install, values=values, kubeconfig=release.rig.plane.kubeconfig)


async def test_an_upgrade_keeps_what_the_servers_wrote_and_restarts_nothing(release):
    async def state():
        names = sorted(p["metadata"]["name"] for p in (await release.call("GET", f"{CORE}/pods"))["items"])  # fmt: skip
        secrets = [await release.secret(name) for name in ("gpubus-tls", "gpubus-tls-scheduler")]
        return names, secrets, (await release.registration())["clientConfig"]["caBundle"]

    before = await state()
    await release.helm("upgrade", values=VALUES | {"webhook": {"ignoredNamespaces": ["mine"]}})
    assert await state() == before
    selector = (await release.registration())["namespaceSelector"]
    assert selector["matchExpressions"][-1]["values"] == ["mine"]


@pytest.mark.timeout(500)
async def test_a_rolling_upgrade_of_agents_and_servers_fails_no_pod_of_a_steady_stream(
    release, pods
):
    async def own_pods():
        found = await pods.items(f"{CORE}/pods")
        return {p["metadata"]["name"] for p in found if re.match("gpubus-(agent|server)", p["metadata"]["name"])}  # fmt: skip

    async def replaced():
        return not before & await own_pods()

    before = await own_pods()
    async with stream_of_pods(pods):
        anew = {"podAnnotations": {"release": "next"}}
        await release.helm(
            "upgrade", values=VALUES | {"agent": VALUES["agent"] | anew, "server": anew}
        )
        await until(replaced, timeout=150, every=0.5)
        await release.until_rolled_out()


async def test_an_upgrade_to_supplied_certificates_and_a_secured_kafka(release, pods):
    now, plane = datetime.now(UTC), release.rig.plane
    server = server_data({}, [HOST], now)
    cert, key = plane.cert_file.read_bytes(), plane.key_file.read_bytes()
    secrets = {
        "own-server": {name: pem for name, pem in server.items() if name != "ca.key"},
        "own-scheduler": client_data({}, server, "our: scheduler", now),
        "bus-tls": {"ca.crt": cert, "tls.crt": cert, "tls.key": key},
        "bus-login": {name: text.encode() for name, text in KAFKA_LOGIN.items()},
    }
    for name, data in secrets.items():
        await release.call("POST", f"{CORE}/secrets", {"metadata": {"name": name}, "data": data})
    external = {
        "brokers": [release.rig.secured_broker],
        "tls": {"enabled": True, "caSecret": "bus-tls", "clientSecret": "bus-tls"},
        "sasl": {"mechanism": "PLAIN", "secret": "bus-login"},
    }
    changes = {
        "tls": {"serverSecret": "own-server", "schedulerSecret": "own-scheduler", "schedulerCommonName": "our: scheduler"},
        "kafka": {"enabled": False, "external": external},
        "server": {"replicas": 1},
        "scheduler": {"replicas": 1},
    }  # fmt: skip
    # The outgoing servers lose the right to their Secrets a moment before they end.
    release.excused |= {("gpubus-server", "get", "secrets"), ("gpubus-kafka", "get", "secrets")}
    await release.helm("upgrade", values=VALUES | changes)
    await release.until_rolled_out()
    names = {each["metadata"]["name"] for each in await pods.items(f"{APPS}/deployments")}
    assert names == {"gpubus-server", "gpubus-scheduler"}
    await run(pods, "after", gpu=1, mem=1024)

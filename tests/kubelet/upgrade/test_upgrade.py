"""Real upgrades from the last release's chart and code, under a stream of pods."""

import gzip
import json
import time
from datetime import UTC, datetime

import pytest
import yaml

from tests.chart.helm import HelmError, helm, render
from tests.kubelet.chart.cluster import cluster_for_charts, one_release
from tests.kubelet.chart.release import APPS, BY_TICKET, CLASSES, CORE, NAMESPACE, SANDBOX
from tests.kubelet.chart.stream import stream_of_pods
from tests.kubelet.chart.test_release import QUICK, run
from tests.kubelet.rig.agent import NODE
from tests.kubelet.rig.images import RELEASED
from tests.support.manifests import pod
from tests.support.servers import until

pytestmark = pytest.mark.timeout(900)
POLICIES = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolic"
NEW_IMAGE = ("--reuse-values", "--set=image.tag=new")
# The audit of each pod's card reads MPS's variables.
AUDITED = SANDBOX | {"mps": {"enabled": True}}


@pytest.fixture(scope="module")
def cluster(rig):
    with cluster_for_charts(rig):
        yield rig


@pytest.fixture
def release(cluster):
    with one_release(cluster) as release:
        yield release


@pytest.fixture(autouse=True)
async def _describe(release):
    yield
    print(await release.describe())  # Shown if the test has failed.


async def install_released(release, pods, **values):
    """With one pod that has ended, and one that runs on. Returns a span that has both."""
    values = AUDITED | {"image": {"tag": "released"}} | values
    await release.helm("install", "--create-namespace", values=values, chart=RELEASED / "deploy/chart")  # fmt: skip
    await release.until_rolled_out()
    began = now()
    await run(pods, "ended", gpu=1)
    await run(pods, "stays", gpu=1, mem=8192)
    await pods.delete("ended")

    async def gone():
        return len(await pods.items()) == 1

    await until(gone)
    pods.runtime.created[:] = await pods.starts("stays")
    ended = time.time()
    # Until the leader has stored them, each server answers with times of its own.
    await until(lambda: time.time() > ended + 12)
    return f"--from={began}", f"--to={now(-1)}"


def now(offset_s=0):
    return datetime.fromtimestamp(time.time() + offset_s, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


async def ask(release, *arguments):
    async def answered():
        status, text = await release.gpubus(release.rig.plane.kubeconfig, *arguments, "-o", "json")
        start = text.find("{")
        return status == 0 and json.JSONDecoder().raw_decode(text[start:])[0]

    return await until(answered, timeout=200, every=1)


async def bill(release, *span):
    items = (await ask(release, "report", "--by=pod", *span))["items"]
    return {each["pod"].removeprefix("default/"): each["gpu_hours"] for each in items}


async def past(release):
    return (await ask(release, "history", "--pod=ended"))["items"]


async def doubts(release):
    _, text = await release.gpubus(release.rig.plane.kubeconfig, "doctor", "-o", "json")
    findings = json.JSONDecoder().raw_decode(text)[0]["items"]
    # In the sandbox's own PID namespace the agent cannot tell whose memory is whose.
    return [f["text"] for f in findings if f["level"] != "ok" and f["check"] != "protection"]


async def names(release, component):
    """Of the containers of that component's pods."""
    return sorted(each["spec"]["containers"][0]["name"] for each in await release.own_pods(component))  # fmt: skip


async def restart(pods, name):
    """Its container must come back with the same card."""
    (first,) = await pods.starts(name)
    pods.runtime.exit(first.id)

    async def again():
        return (await pods.starts(name))[1:]

    assert (await until(again))[0].devices == first.devices


async def hold_the_agent(release):
    """As on a node that the rollout has yet to reach."""
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["DELETE"], "resources": ["pods"]}  # fmt: skip
    agents = {"matchLabels": {"app.kubernetes.io/component": "agent"}}
    spec = {"matchConstraints": {"resourceRules": [rule], "objectSelector": agents}, "validations": [{"expression": "false"}]}  # fmt: skip
    await release.call("POST", f"{POLICIES}ies", {"metadata": {"name": "hold"}, "spec": spec})
    binding = {"policyName": "hold", "validationActions": ["Deny"]}
    await release.call("POST", f"{POLICIES}ybindings", {"metadata": {"name": "hold"}, "spec": binding})  # fmt: skip


async def test_the_default_install_keeps_its_accounts_and_its_old_agents(release, pods):
    span = await install_released(release, pods)
    before, history = await bill(release, *span), await past(release)
    assert before.keys() == {"ended", "stays"}
    assert "bound" in [each["kind"] for each in history]

    await release.call("POST", CLASSES, {"metadata": {"name": "local"}, "provisioner": "kubernetes.io/no-provisioner"})  # fmt: skip
    workloads = (await release.call("GET", f"{APPS}/deployments"))["items"]
    for flags, words in {
        NEW_IMAGE: "this cluster has no default StorageClass; name one",
        (*NEW_IMAGE, "--set=kafka.persistence.storageClass=fast"): "StorageClass fast does not exist",
        (*NEW_IMAGE, "--set=kafka.persistence.storageClass=local"): "makes no volumes and has no free one",
        (*NEW_IMAGE, "--set=kafka.enabled=false,kafka.external.brokers={a:1}"): "the only copy of the accounts",
    }.items():  # fmt: skip
        with pytest.raises(HelmError, match=words):
            await release.helm("upgrade", *flags)
    assert (await release.call("GET", f"{APPS}/deployments"))["items"] == workloads

    await release.add_storage()
    await hold_the_agent(release)
    (agent,) = await release.own_pods("agent")
    async with stream_of_pods(pods) as streamed:
        await release.helm("upgrade", *NEW_IMAGE)

        async def servers_are_new():
            images = [each["spec"]["containers"][0]["image"] for each in await release.own_pods("server")]  # fmt: skip
            return images == ["gpubus:new"] * 2

        await until(servers_are_new, timeout=300, every=0.5)
        await run(pods, "by-old-agent", gpu=1, mem=1024)
        assert [each["metadata"]["uid"] for each in await release.own_pods("agent")] == [agent["metadata"]["uid"]]  # fmt: skip
        assert await names(release, "kafka") == ["kafka", "operator"]
        assert await bill(release, *span) == before
        assert "the old broker, which has no login, still runs" in await doubts(release)
        await release.call("DELETE", f"{POLICIES}ybindings/hold")
        await release.call("PATCH", f"{APPS}/daemonsets/gpubus-agent-share", {"metadata": {"annotations": {"again": "1"}}})  # fmt: skip
        await release.until_rolled_out()
    assert await names(release, "kafka") == ["operator"]
    assert (await bill(release, *span), await past(release)) == (before, history)
    whole, ended = (span[0], f"--to={now(1)}"), time.time()
    await until(lambda: time.time() > ended + 12)
    backup, admin = release.rig.folder / "accounts.gz", release.rig.plane.kubeconfig

    async def stored():
        assert (await release.gpubus(admin, "accounts", "export", backup))[0] == 0
        lines = map(json.loads, gzip.decompress(backup.read_bytes()).splitlines())
        ends = [t for line in lines for t in line.get("record", {}).get("tenures", ()) if t.get("ended")]  # fmt: skip
        return {f"default/{name}" for name in streamed} <= {each["pod"] for each in ends} and ends

    ends = await until(stored, every=1)
    everything = await bill(release, *whole)
    # A pod that is dated by its stamps, and began and ended in one second, has no row.
    instant = {each["pod"].removeprefix("default/") for each in ends if each["until"] == each["start"]}  # fmt: skip
    assert set(streamed) - instant <= everything.keys()

    (broker,) = await release.own_pods("broker")
    await release.call("DELETE", f"{CORE}/pods/{broker['metadata']['name']}")
    await release.until_rolled_out()
    assert (await bill(release, *span), await bill(release, *whole)) == (before, everything)

    await release.uninstall()
    await release.helm("install", values=AUDITED)
    await release.until_rolled_out()
    assert (await bill(release, *span), await bill(release, *whole)) == (before, everything)
    await run(pods, "after", gpu=1, mem=1024)

    async def healthy():  # The server that answers may have yet to see the leader, or the agent.
        print(found := await doubts(release))
        return not found

    await until(healthy, every=1)

    # The volume is lost all the same, while the servers run on.
    assert (await release.gpubus(admin, "accounts", "export", backup))[0] == 0
    no_volume = AUDITED | {"kafka": {"persistence": {"enabled": False}}}
    with pytest.raises(HelmError, match="would start the broker without the accounts"):
        await release.helm("upgrade", values=no_volume)
    await release.call("DELETE", f"{CORE}/persistentvolumeclaims/gpubus-broker")
    await release.helm("upgrade", values=no_volume)
    await release.until_rolled_out()

    async def noticed():
        return any("were lost" in text for text in await doubts(release))

    await until(noticed, every=1)

    async def imported():  # A server refuses until it has read the new broker.
        return (await release.gpubus(admin, "accounts", "import", backup))[0] == 0

    await until(imported, every=1)
    assert (await bill(release, *span), await bill(release, *whole)) == (before, everything)
    assert not await noticed()


@pytest.fixture
async def manifest(release):
    path = release.rig.folder / "objects.yaml"
    path.write_text(yaml.safe_dump_all((await render(AUDITED)).values()))
    yield path
    await release.kubectl("delete", "--wait=false", "--ignore-not-found", "-f", path)


async def test_so_does_one_with_a_volume_when_rendered_as_by_argo_cd(release, pods, manifest):
    await release.add_storage()
    span = await install_released(release, pods, kafka={"persistence": {"enabled": True}})
    before = await bill(release, *span)
    async with stream_of_pods(pods):
        # Under Helm's name, so that the fields that it wrote go, as they would under Argo CD's.
        await release.kubectl("apply", "--server-side", "--field-manager=helm", "-f", manifest)
        await release.until_rolled_out()
    assert (await names(release, "kafka"), await bill(release, *span)) == (["operator"], before)

    # The way to revoke a login: the operator makes a new authority, and restarts the broker.
    (broker,), login = await release.own_pods("broker"), await release.secret("gpubus-broker-login")
    await release.call("PATCH", f"{CORE}/secrets/gpubus-broker-tls", {"data": None})

    async def restarted():
        return broker["metadata"]["uid"] not in [each["metadata"]["uid"] for each in await release.own_pods("broker")]  # fmt: skip

    await until(restarted)
    assert (await release.secret("gpubus-broker-login"))["ca.crt"] != login["ca.crt"]
    await release.refresh_secrets()
    assert await bill(release, *span) == before
    await run(pods, "after", gpu=1, mem=1024)


async def test_an_external_kafka_needs_no_storage_and_no_new_setting(release, pods):
    external = {"enabled": False, "external": {"brokers": [release.rig.broker_address]}}
    span = await install_released(release, pods, kafka=external)
    before = await bill(release, *span)
    async with stream_of_pods(pods):
        await release.helm("upgrade", *NEW_IMAGE, values={"agent": BY_TICKET})
        await release.until_rolled_out()
    assert (await names(release, "kafka"), await bill(release, *span)) == ([], before)
    await run(pods, "ticket", gpu=1, mem=1024)
    assert "GPUBUS_TICKET" in (await pods.starts("ticket"))[0].env
    await restart(pods, "stays")

    # No gate outlasts the roll-back, and the old release starts the pods that had one.
    later, waiting = {"example.com/later": "true"}, []

    async def gated():
        return [each for each in await pods.items() if each["spec"].get("schedulingGates")]

    async def backlog():  # The server that admits a pod may not yet know that the last one waits.
        waiting.append(name := f"w{len(waiting)}")
        await pods.create(pod(name, gpu=1, mem=256, spec=QUICK | {"nodeSelector": later}))
        await pods.refused(name, "node")
        return len(await gated()) >= 4

    await until(backlog)
    await helm("rollback", "gpubus", "-n", NAMESPACE, kubeconfig=release.rig.plane.kubeconfig)
    await release.until_rolled_out()
    assert await gated() == []
    await restart(pods, "ticket")
    await release.call("PATCH", f"/api/v1/nodes/{NODE}", {"metadata": {"labels": later}})
    for name in waiting:
        await pods.bound(name)

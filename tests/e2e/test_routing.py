"""A trial on one pool: opt-in routing, with a real API server and both schedulers."""

import contextlib
import json
import os
import signal
import ssl
from functools import partial

import pytest
from aiohttp import web

from consumers.extender.admission import admission_routes, webhook_configuration
from consumers.metrics import Metrics
from consumers.state.view import View
from gpubus.local.process import HOST, free_port
from pipeline.errors import GpubusError
from pipeline.http import listening
from pipeline.kube.client import ApiError
from pipeline.kube.webhooks import REGISTRATION, read_registration
from pipeline.routing import review
from pipeline.routing.people import SharedAccounts
from tests.pipeline.test_routing import ENABLED, IGNORE, WHOSE, labelled, with_env
from tests.support.cluster import PODS, assignment
from tests.support.manifests import container, pod
from tests.support.servers import until
from tests.support.workloads import pod_group

CARD = {"model": "X", "memory_mib": 16384}
NODES = [
    # The default scheduler prefers the node with the most CPU to spare.
    {"name": "share-a", "cpu": "640", "gpus": [CARD] * 2},
    {"name": "share-b", "cpu": "640", "gpus": [CARD] * 2},
    {"name": "watched", "cpu": "8", "mode": "observe", "gpus": [CARD] * 2},
]
FLAGS = [
    "--bus=kafka",
    "--routing=opt-in",
    "--gpushare-unit=MiB",
    "--leave-scheduler=volcano",
    "--map-resource=example.com/vmem=nvidia.com/gpumem",
]
HOSTDEV = "nvidia.com/hostdev"


def busy(name):
    main = container(gpu=1)
    main["resources"]["requests"] = {"cpu": "2"}
    return pod(name, main)


async def runs_on(cluster, name):
    async def running():
        found = await cluster.pod(name)
        assert found["status"]["phase"] != "Failed", found["status"]
        return found["status"]["phase"] == "Running" and found["spec"]["nodeName"]

    return await until(running)


async def dry_run(cluster, manifest):
    path = f"/api/v1/namespaces/{manifest['metadata']['namespace']}/pods"
    return json.loads(await cluster.api.call("POST", path, manifest, params={"dryRun": "All"}))


async def advertise(cluster, node, resource, count):
    amounts = {resource: count and str(count)}
    status = {"status": {"capacity": amounts, "allocatable": amounts}}
    await cluster.api.call("PATCH", f"/api/v1/nodes/{node}/status", status)


async def test_left_out_pods_wait_rather_than_land_on_a_share_node(cluster):
    await cluster.create(busy("x"), labelled(busy("y"), IGNORE))
    assert [await runs_on(cluster, name) for name in "xy"] == ["watched", "watched"]
    await cluster.create(busy("z"), labelled(pod("ours", **{"example.com/vmem": 3000}), ENABLED))
    await cluster.refused("z", "2 node(s) didn't match Pod's node affinity")
    assert (await cluster.bound("ours"))["main"][0][1] == 3000
    volcanos = labelled(pod(gpu=1, spec={"schedulerName": "volcano"}), ENABLED)
    assert (await dry_run(cluster, volcanos))["spec"]["schedulerName"] == "volcano"


async def test_with_no_server_a_left_out_pod_is_created_and_runs(stack, cluster):
    stack.kubectl("taint", "node", "-lgpubus.io/mode=share", "gpubus.io/share:NoSchedule")
    opted_in = labelled(pod("ours", mem=1), ENABLED)
    ours = [stack.pid("server"), stack.pid("gpu-scheduler")]
    try:
        for pid in ours:  # Frozen is worse than gone: a call to it has to time out.
            os.kill(pid, signal.SIGSTOP)
        (made,) = await cluster.create(busy("theirs"))
        assert (made["spec"]["schedulerName"], made["spec"].get("affinity")) == ("default-scheduler", None)  # fmt: skip
        assert await runs_on(cluster, "theirs") == "watched"
        with pytest.raises(ApiError):  # The API server ends a late call in one of several ways.
            await cluster.api.call("POST", PODS, opted_in, params={"timeout": "2s"})
    finally:
        for pid in ours:
            os.kill(pid, signal.SIGCONT)
    await cluster.create(opted_in)
    assert (await runs_on(cluster, "ours")).startswith("share-")
    stack.kubectl("taint", "node", "-lgpubus.io/mode=share", "gpubus.io/share-")


async def test_a_network_card_in_nvidias_group_is_counted(cluster):
    await advertise(cluster, "share-b", HOSTDEV, 1)
    names = ["p0", "p1", "p2"]
    await cluster.create(labelled(pod("p0", mem=1024, **{HOSTDEV: 1}), ENABLED))
    assert await runs_on(cluster, "p0") == "share-b"
    await cluster.create(*(labelled(pod(n, mem=1024, **{HOSTDEV: 1}), ENABLED) for n in names[1:]))
    for name in names[1:]:
        await cluster.refused(name, f"3 Insufficient {HOSTDEV}")


async def test_what_the_replaced_systems_ran_runs(cluster):
    every = with_env(container(mem=100), "all"), with_env(container("side"), "")
    wanted = {
        "vgpu": (pod(percent=10, **{"nvidia.com/vgpu": 2, "nvidia.com/priority": 1}), [(1638, 0)] * 2),
        "arena": (pod(gpushare=8138, **{"aliyun.com/gpu-core.percentage": 30}), [(8138, 30)]),
        "sliced": (pod(**{"nvidia.com/gpu.shared": 1}, mem=500), [(500, 0)]),
        "kai": (pod(annotations={"gpu-fraction": "0.25"}), [(4096, 0)]),
        "every": (pod("p", *every), [(100, 0)]),
    }  # fmt: skip
    for name, (manifest, want) in wanted.items():
        manifest["metadata"]["name"] = name
        await cluster.create(labelled(manifest, ENABLED))
        await runs_on(cluster, name)
        shares = assignment(await cluster.pod(name))["containers"]["main"]
        assert [(share["memory_mib"], share["cores"]) for share in shares] == want


async def test_a_gang_beside_volcano_is_kept_together_and_its_markers_are_told(stack, cluster):
    """Its shares cannot stay with Volcano, so neither do its head and its whole cards."""

    def member(name, gang="g", **limits):
        marker = {"scheduling.k8s.io/group-name": gang}
        made = pod(name, annotations=marker, spec={"schedulerName": "volcano"}, **limits)
        return labelled(made, ENABLED)

    async def notes(name):
        return " ".join(json.loads((await cluster.http(f"/v1/why?pod=default/{name}"))[1])["notes"])

    # These two meet entries that fail open, so on a busy machine they may need another try.
    async def warned(made):
        flags = "--dry-run=server", "--warnings-as-errors"
        try:
            stack.kubectl("apply", *flags, "-f-", stdin=json.dumps(made))
        except GpubusError as error:
            return "networkTopology has no effect" in str(error)
        return False

    async def follows(made):
        ours = (await cluster.create(made))[0]["spec"]["schedulerName"] == "gpubus"
        if not ours:
            await cluster.delete(made["metadata"]["name"], gracePeriodSeconds=0)
        return ours

    total = {"nvidia.com/gpu": "2", "nvidia.com/gpumem": "1000"}
    group = pod_group(minMember=3, minResources=total) | {"metadata": {"name": "g"}}
    stack.kubectl("apply", "-f-", stdin=json.dumps(group))
    group["spec"]["networkTopology"] = {"mode": "hard"}
    await until(lambda: warned(group))
    stack.kubectl("apply", "-f-", stdin=json.dumps(group))
    for made in (member("head"), member("card", gpu=1), member("share", mem=1000)):
        await until(partial(follows, made))
    assert all([await runs_on(cluster, name) for name in ("head", "card", "share")])
    await cluster.refused("head", "networkTopology has no effect", bound=True)
    assert "networkTopology has no effect" in await notes("share")

    # Nothing shows that this gang will have GPUs.
    await cluster.create(member("early", "bare"))
    await cluster.create(member("worker", "bare", mem=1000))

    async def split():
        return "nothing serves the name volcano" in await notes("worker")

    await until(split)
    assert "default/early names volcano" in await notes("early")
    await until(partial(follows, member("late", "bare")))


@contextlib.asynccontextmanager
async def routed_with(stack, api, settings):
    """The stack's registration, as made for these settings and calling a webhook of the test's."""
    folder, port = stack.folder / "gpubus-run", free_port()
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "tls.crt", folder / "tls.key")
    calls = []

    @web.middleware
    async def noting(request, handler):
        calls.append(request.path)
        return await handler(request)

    app = web.Application(middlewares=[noting])
    app.add_routes(
        admission_routes(
            settings, Metrics(View()), (), api, None, *[lambda _: False] * 2, SharedAccounts()
        )
    )
    before = json.loads(await api.call("GET", REGISTRATION))["webhooks"]
    address = before[0]["clientConfig"] | {"url": f"https://{HOST}:{port}/admit"}
    async with listening(app, HOST, port, tls):
        hooks = webhook_configuration(address, settings)["webhooks"]
        await api.call("PATCH", REGISTRATION, {"webhooks": hooks})
        try:
            yield calls
        finally:
            await api.call("PATCH", REGISTRATION, {"webhooks": before})


async def test_the_api_server_picks_the_pods_that_the_review_does(stack, cluster):
    """Only a pod for our scheduler may meet an entry that fails closed."""
    api, spaces = cluster.api, {}
    assert (await read_registration(api)).routing.leave_schedulers == ("volcano",)
    for _, labels, _, _ in WHOSE.values():
        if (key := str(labels)) not in spaces:
            spaces[key] = f"space-{len(spaces)}"
            metadata = {"name": spaces[key], "labels": labels}
            await api.call("POST", "/api/v1/namespaces", {"metadata": metadata})
    for settings in {str(row[0]): row[0] for row in WHOSE.values()}.values():
        async with routed_with(stack, api, settings) as calls:

            async def in_use():
                with contextlib.suppress(ApiError):
                    await dry_run(cluster, labelled(pod(mem=1), ENABLED))
                return calls

            await until(in_use)
            for name, (own, labels, manifest, want) in WHOSE.items():
                if own == settings:
                    calls.clear()
                    metadata = manifest["metadata"] | {"namespace": spaces[str(labels)]}
                    made = (await dry_run(cluster, manifest | {"metadata": metadata}))["spec"]
                    told = review(manifest, settings, namespace_labels=labels).pod["spec"]
                    entries = {"routed": ["closed"], "left-out": ["open"], "untouched": []}[want]
                    if want == "left-out" and told.get("schedulerName") == "gpubus":
                        entries = ["closed", "open"]
                    met = ["open" if path.endswith("left-out") else "closed" for path in calls]
                    assert met == entries, name
                    assert made.get("affinity") == told.get("affinity"), name
                    assert made["schedulerName"] == told.get("schedulerName", "default-scheduler")

"""Reclaim, moves, drains and the soft taint, with the real scheduler and controllers."""

import json

from tests.support.manifests import pod
from tests.support.servers import until

FLAGS = ["--steer-plain-pods"]
CARD = {"model": "X", "memory_mib": 16384}
NODES = [
    {"name": "lean", "cpu": 2, "gpus": [CARD, CARD], "labels": {"pool": "batch"}},
    {"name": "rich", "cpu": 64, "gpus": [CARD, CARD], "labels": {"pool": "batch"}},
    {"name": "lab", "cpu": 64, "gpus": [CARD], "labels": {"pool": "lab"}},
]
BATCH = {"nodeSelector": {"pool": "batch"}}
NAMESPACE = "/api/v1/namespaces/default"
DEPLOYMENTS = "/apis/apps/v1/namespaces/default/deployments"
BUDGETS = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"


async def deploy(cluster, name, **options):
    template = pod(name, **options)
    template["metadata"] = {"labels": {"app": name}, "annotations": options.get("annotations")}
    template = {key: template[key] for key in ("metadata", "spec")}
    spec = {"selector": {"matchLabels": {"app": name}}, "template": template}
    await cluster.api.call("POST", DEPLOYMENTS, {"metadata": {"name": name}, "spec": spec})
    return await running(cluster, name)


async def pods_of(cluster, app):
    found = await cluster.items(f"{NAMESPACE}/pods?labelSelector=app%3D{app}")
    return [each for each in found if "deletionTimestamp" not in each["metadata"]]


async def running(cluster, app, other_than=None):
    """Wait until its pod runs, and return the node."""

    async def node():
        for each in await pods_of(cluster, app):
            if each["status"]["phase"] == "Running" and each["spec"]["nodeName"] != other_than:
                return each["spec"]["nodeName"]
        return None

    return await until(node)


async def told(cluster, reason):
    return [
        e["message"] for e in await cluster.items(f"{NAMESPACE}/events") if e["reason"] == reason
    ]


async def test_all_of_it_on_one_cluster(cluster, gpubus, stack):
    try:
        idle = {"metadata": {"annotations": {"gpubus.io/reclaim-when-idle": "1s"}}}
        await cluster.api.call("PATCH", NAMESPACE, idle)
        await deploy(cluster, "notebook", on="lab", gpu=1)
        busy = {"sim.gpubus.io/memory-percent": "50", "sim.gpubus.io/load-percent": "50"}
        home = await scatter(cluster, stack, busy)
        await moves_for_a_waiting_pod(cluster, home, busy)
        await defrag_and_drain(cluster, gpubus, home)
        await reclaim(cluster)
        await leaves_a_failed_card(cluster, gpubus)
        nodes = await cluster.items("/api/v1/nodes")
        taints = {n["metadata"]["name"]: n["spec"].get("taints", []) for n in nodes}
        ours = {"key": "gpubus.io/share", "value": "short-of-cpu", "effect": "PreferNoSchedule"}
        assert [name for name in taints if ours in taints[name]] == ["lean"]
    finally:
        await cluster.api.call("DELETE", DEPLOYMENTS)


async def scatter(cluster, stack, busy):
    """A small pod on each batch node, of which the one on `lean` may move."""
    stack.kubectl("cordon", "rich")
    movable = busy | {"gpubus.io/movable": "true"}
    home = await deploy(cluster, "web", mem=1024, spec=BATCH, annotations=movable)
    stack.kubectl("uncordon", "rich")
    await deploy(cluster, "fixed", on="rich", mem=1024, annotations=busy)
    assert await cluster.metric("scattered_nodes") == 1
    return home


async def moves_for_a_waiting_pod(cluster, home, busy):
    own = busy | {"gpubus.io/reclaim-when-idle": "never"}
    await cluster.create(pod("big", gpu=2, spec=BATCH, annotations=own))
    await cluster.bound("big")
    assert (await cluster.node_of("big"), await running(cluster, "web", home)) == (home, "rich")
    assert await told(cluster, "Moved") == [
        f"Moved to make room on a GPU of {home} for default/big"
    ]
    await cluster.delete("big")


async def defrag_and_drain(cluster, gpubus, home):
    [web] = await pods_of(cluster, "web")
    card = json.loads(web["metadata"]["annotations"]["gpubus.io/assignment"])["containers"]["main"]
    budget = {"maxUnavailable": 0, "selector": {"matchLabels": {"app": "fixed"}}}
    await cluster.api.call("POST", BUDGETS, {"metadata": {"name": "keep"}, "spec": budget})
    rows = json.loads(gpubus("drain", "rich", "--dry-run", "-ojson"))["items"]
    assert [(row["state"], "default/keep" in row["reason"]) for row in rows] == [
        ("blocked", True),
        ("evictable", False),
    ]
    assert "the drain goes on" in gpubus("drain", "rich", "--timeout-seconds=0", status=1)
    assert await running(cluster, "web", "rich") == home
    assert "uncordoned GPU 1" in gpubus("uncordon", "rich")
    printed = gpubus("defrag", "--apply")
    assert "1 move(s) would empty 1 card(s)" in printed
    assert f"emptied {home}:" in printed
    assert await running(cluster, "web", home) == "rich"
    await cluster.api.call("DELETE", BUDGETS)
    assert "drained rich:" in gpubus("drain", "rich", f"--gpu={card[0]['index']}")


async def leaves_a_failed_card(cluster, gpubus):
    gpubus("uncordon", "rich")
    home = await running(cluster, "web")
    for index in (0, 1):
        gpubus("fault", home, "xid", f"--gpu={index}", "--code=79")
    await running(cluster, "web", home)
    events = await until(lambda: told(cluster, "GPUFailed"))
    assert all(text.endswith("has failed: Xid 79") for text in events)


async def reclaim(cluster):
    assert await told(cluster, "ReclaimedIdle") == []
    await cluster.create(pod("job", on="lab", gpu=1))
    await cluster.bound("job")

    async def marked():
        pods = await pods_of(cluster, "notebook")
        return [p["metadata"].get("annotations", {}).get("gpubus.io/replaces") for p in pods] == [
            "idle"
        ]

    await until(marked)
    assert await cluster.metric('waste_evictions_total{cause="idle"') == 1

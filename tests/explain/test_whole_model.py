"""`plan` and `why` for pods that need more than cards."""

import copy
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import msgspec
import pytest
from aiohttp.test_utils import make_mocked_request

from consumers.api import plan, why
from consumers.api.queue import QueueReads
from consumers.placement.policy import Binpack
from consumers.state.refusals import Refusal
from gpubus.inputs.nodes import GpuSpec, NodeSpec
from gpubus.replay.nodes import PlayedNode
from pipeline.events import encode
from pipeline.routing import RoutingSettings
from tests.explain.test_diagnosis import diagnose
from tests.support.generated import case_of, world_of
from tests.support.operators import Operators, job_set, leader_worker_set, replicated, template
from tests.support.site import DATA, NEVER, ZONE, Site, apart_from, job, near, singles, spread

RDMA = "rdma/hca"


def listing(site, existing=()):
    async def listed(client, path, fields=""):
        nodes = [kube.traits for kube in site.view.residents.nodes.values()]
        found = {"nodes": nodes, "pods": existing}.get(path.rpartition("/")[2], ())
        return [encode(each) for each in found]

    return listed


async def planned(site, *jobs, existing=(), **asked):
    pods = [copy.deepcopy(each) for manifests in jobs for each in manifests]
    for main in (each["spec"]["containers"][0]["resources"] for each in pods):
        main["limits"] |= main["requests"]
    planning = plan.Planning(site.view, None, Binpack, site.scheduler, RoutingSettings())
    with mock.patch.object(plan, "list_all", listing(site, existing)):
        return (await planning._plan(plan.Question(pods=list(map(encode, pods)), **asked))).pods


async def asked_why(site, manifest):
    client = SimpleNamespace(call=mock.AsyncMock(return_value=encode(manifest)))
    asking = why.Why(site.view, client, QueueReads(site.view, site.scheduler), RoutingSettings())
    with mock.patch.object(why, "namespace_labels", mock.AsyncMock(return_value={})):
        return await asking.answer(make_mocked_request("GET", "/?pod=default/any"))


def nodes(pods):
    return "".join(sorted(each.node or "-" for each in pods))


ONE_A_NODE = {
    Refusal.ANTI_AFFINITY: {"spec": apart_from("web")},
    Refusal.PORT: {"port": 80},
    f"not enough {RDMA}": {"needs": {RDMA: 1}},
}


@pytest.mark.parametrize(("reason", "rule"), ONE_A_NODE.items())
async def test_a_plan_counts_the_pods_that_run_and_those_that_it_has_planned(reason, rule):
    site = Site(4, 4, 4, has={RDMA: 1})
    site.submit(job("web", on="b", gpu=1, **rule))
    found = await planned(site, singles("web", 3, gpu=1, **rule))
    assert (nodes(found), found[2].reasons, found[2].warnings) == ("-ac", {reason: 3}, [])
    assert nodes(await planned(site, job("web", 3, gpu=1, **rule))) == "---"


async def test_a_pod_waits_for_a_neighbour_that_comes_later_in_the_file():
    site, follower = Site(4, 4), job("worker", 2, gpu=1, spec=near("lead"))
    assert nodes(await planned(site, follower, job("lead", on="b", gpu=1))) == "bbb"
    (alone,) = await planned(site, job("worker", gpu=1, spec=near("lead")), job("lead"))
    assert (alone.node, "pods that are left out" in alone.warnings[0]) == (None, True)


async def test_a_drained_node_is_no_domain_and_its_pods_are_no_neighbours():
    site = Site(4, 4, 4, zones="xxy")
    site.submit(job("db", on="a", spec=apart_from("web", ZONE)))
    web, even = job("web", on="b", gpu=1), singles("even", 3, gpu=1, spec=spread("even"))
    assert [nodes(await planned(site, web, without=gone)) for gone in ([], ["a"])] == ["-", "b"]
    assert "-" not in nodes(await planned(site, even, without=["a"]))


@pytest.mark.parametrize(("kind", "node"), [("persistentVolumeClaim", None), ("ephemeral", "b")])
async def test_a_moved_pod_is_held_back_by_its_volume_unless_it_gets_a_new_one(kind, node):
    site, source = Site(1, 1), {"claimName": "db-data"}
    site.volume_on("a")
    claim = {"metadata": {"name": "db-data"}, "spec": {"volumeName": "pv"}}
    site.apply({"kind": "PersistentVolumeClaim"} | claim)
    site.submit(db := job("db", gpu=1, spec={"volumes": [{"name": "data", kind: source}]}))
    db[0]["spec"]["nodeName"] = "a"
    (moved,) = await planned(site, existing=db, without=["a"])
    assert (moved.node, bool(moved.warnings)) == (node, bool(node))


async def test_an_added_node_has_enough_disk():
    new = PlayedNode(NodeSpec(name="z", gpus=(GpuSpec(model="X", memory_mib=9, reserved_mib=0),)))
    added = [plan.NewNode(msgspec.Raw(encode(new.manifest())), new.inventory())]
    big = job("big", gpu=1, needs={"ephemeral-storage": "50Ti"})
    assert nodes(await planned(Site(1), big, add_nodes=added)) == "z"


REMOVE = "remove default/other"
# fmt: off
CAUSES = {
    "a device": ({"needs": {RDMA: 1}}, {"needs": {RDMA: 2}}, "1 of rdma/hca short", ["ask for only 1 of rdma/hca", REMOVE]),
    "a disk": ({"needs": {"ephemeral-storage": "1Gi"}}, {"needs": {"ephemeral-storage": "1Gi"}}, "1024Mi of ephemeral-storage short", ["ask for no ephemeral-storage", REMOVE]),
    "a port": ({"port": 80}, {"port": 80}, "its host port is taken by default/other", ["drop its hostPort, or choose a free one", REMOVE]),
    "its own anti-affinity": ({}, {"spec": apart_from("other")}, "anti-affinity keeps it from default/other", ["make its required pod anti-affinity a preferred one", REMOVE]),
    "that of another": ({"spec": apart_from("p")}, {}, "anti-affinity keeps it from default/other", [REMOVE]),
    "affinity": ({}, {"spec": near("db")}, Refusal.AFFINITY, ["make its required pod affinity a preferred one"]),
    "spread": ({}, {"spec": spread("p", "rack")}, Refusal.SPREAD, ["set whenUnsatisfiable: ScheduleAnyway in its topology spread"]),
    "a volume": ({}, {"spec": DATA}, "cannot reach the volume of the claim data", ["replace the claim data with one whose volume a can reach"]),
}
# fmt: on


@pytest.mark.parametrize(("other", "own", "cause", "remedies"), CAUSES.values(), ids=list(CAUSES))
async def test_why_names_what_is_in_the_way(other, own, cause, remedies):
    site = Site(1, has={RDMA: 2, "ephemeral-storage": "1Gi"})
    site.volume_on("gone")
    site.submit(job("other", **other), waiting := job("p", gpu=1, **own))
    answer = await asked_why(site, waiting[0])
    assert (answer.state, cause in answer.cause) == ("waiting", True)
    assert [step.text for remedy in answer.remedies for step in remedy.steps] == remedies


async def test_a_resource_that_kube_scheduler_does_not_count_on_nodes_stops_no_pod():
    site = Site(1)
    site.submit(job("first", gpu=1), waiting := job("p", gpu=1, needs={"example.com/dra": 1}))
    site.scheduler.placer.filter(site.view.pods["p"], ["a"], now=site.view.now)
    answer = await asked_why(site, waiting[0])
    assert [step.text for r in answer.remedies for step in r.steps] == ["remove default/first"]
    site.view.pod_gone("first")
    assert (await planned(site, existing=waiting, without=["a"]))[0].lacking == {
        "nvidia.com/gpu": 1
    }
    assert site.scheduler.placer.filter(site.view.pods["p"], ["a"], now=site.view.now).passed


@pytest.mark.parametrize("preempts", [True, False])
@pytest.mark.parametrize("gpu", [{"gpu": 1}, {}], ids=["GPU pods", "plain pods"])
@pytest.mark.parametrize("rule", ONE_A_NODE.values(), ids=list(ONE_A_NODE))
async def test_a_gang_is_not_said_to_be_hopeless_while_pods_are_in_its_way(rule, gpu, preempts):
    site, policy = Site(2, 2, has={RDMA: 1}), {} if preempts else NEVER
    site.stubborn.add("old")
    site.submit(job("old", on="a", labels={"app": "web"}, **rule, **gpu))
    rule = rule | {"spec": rule.get("spec", {}) | policy}
    site.submit(gang := job("web", 2, priority=10, gpu=1, **rule))
    answer = await asked_why(site, gang[0])
    assert "would not fit" not in answer.summary + answer.queue.item.reason
    assert answer.state == ("preempting" if preempts else "gang-waiting")
    assert answer.queue.item.state == (
        "preempting" if preempts else "waiting" if gpu else "stopped"
    )
    assert preempts or ["default/old"] in [[s.pod for s in r.steps] for r in answer.remedies]


OPERATED = {
    "x-w-0-0": job_set("x", replicated("w", 4, template(gpu=1))),
    "x-0": leader_worker_set("x", 1, 4, template(gpu=1), ready=True),
}


@pytest.mark.parametrize(("first", "workload"), OPERATED.items(), ids=list(OPERATED))
async def test_why_knows_the_gang_that_an_operators_object_makes(first, workload):
    site = Operators(4)
    site.submit(job("other", gpu=1))
    site.create(workload)
    manifest = next(pod for pod in site.cluster.pods.values() if pod.metadata.name == first)
    answer = await asked_why(site, manifest)
    assert (answer.state, answer.queue.item.pods) == ("gang-waiting", 4)
    assert [step.pod for step in answer.remedies[0].steps] == ["default/other"]


def diagnosed(case, manifest, *, remedies=True):
    return diagnose(world_of(case), manifest, 9, may_go_on=lambda: remedies)


def carry_out(case, spec, node, step):
    """As its text says. Where that leaves a choice, it does the least."""
    if step.kind == "remove":
        (gone,) = (p for p in case.residents if step.pod.endswith(f"/{p['metadata']['name']}"))
        case.residents.remove(gone)
    elif step.kind == "port":
        for container in (*spec["containers"], *spec["initContainers"]):
            container.pop("ports", None)
    elif step.kind == "pod-affinity":
        del spec["affinity"]["podAntiAffinity" if "anti-" in step.text else "podAffinity"]
    elif step.kind == "spread":
        del spec["topologySpreadConstraints"]
    elif step.kind == "volume":
        spec["volumes"] = [v for v in spec["volumes"] if not step.old.endswith(v["name"])]
    elif step.kind in ("resource", "ask-less"):
        amount = f"{step.value}{ {'cpu': 'm', 'memory': 'Mi'}.get(step.resource, '') }"
        whole = spec.get("resources", {}).get("requests", {})
        for container in (*spec["containers"], *spec["initContainers"]):
            container["resources"]["requests"].pop(step.resource, None)
        whole.pop(step.resource, None)
        spec["containers"][0]["resources"]["requests"][step.resource] = amount
    elif step.kind == "pod-limit":
        node["status"]["allocatable"]["pods"] = step.value
    elif step.kind == "uncordon-node":
        del node["spec"]["unschedulable"]
    elif step.kind == "tolerate":
        key, _, value = step.new.partition(":")[0].partition("=")
        spec.setdefault("tolerations", []).append({"key": key, "value": value})
    else:
        assert step.kind == "select"
        spec["nodeSelector"] = {"kubernetes.io/hostname": node["metadata"]["name"]}
        spec["affinity"].pop("nodeAffinity", None)


def test_each_remedy_works_on_generated_clusters():
    kinds = Counter()
    for case in (case_of(seed, nodes=3, probes=8) for seed in range(25)):
        for manifest in case.probes:
            for remedy in diagnosed(case, manifest).remedies:
                changed, pod = copy.deepcopy((case, manifest))
                by_name = {node["metadata"]["name"]: node for node in changed.nodes}
                for step in remedy.steps:
                    carry_out(changed, pod["spec"], by_name[step.node or remedy.node], step)
                    kinds[step.kind] += 1
                assert remedy.node in diagnosed(changed, pod, remedies=False).fits_on, remedy
    assert kinds.keys() >= {"remove", "port", "pod-affinity", "spread", "volume", "resource", "pod-limit"}  # fmt: skip

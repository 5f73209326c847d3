"""The queue and gangs, against the real kube-scheduler."""

import json

import pytest

from tests.support.manifests import gang_labels, pod
from tests.support.servers import until

FLAGS = ["--reserve-after-seconds=0", "--enqueue-volcano-groups"]
NODES = [{"name": name, "gpus": [{"model": "X", "memory_mib": 16384}] * 2} for name in "abc"]
APART = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [{"labelSelector": {}, "topologyKey": "kubernetes.io/hostname"}]}}  # fmt: skip
POLICIES = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolic"


def gang(name, count, size=None, labels=None, **options):
    members = [pod(f"{name}{n}", **options) for n in range(count)]
    for member in members:
        member["metadata"]["labels"] = (
            gang_labels(name, size or count) if labels is None else labels
        )
    return members


async def bound(cluster):
    return {p["metadata"]["name"]: p["spec"]["nodeName"] for p in await cluster.items() if p["spec"].get("nodeName")}  # fmt: skip


async def until_bound(cluster, *names):
    async def exactly():
        return set(found := await bound(cluster)) == set(names) and found

    return await until(exactly)


async def end(cluster, *names):
    for name in names:
        await cluster.delete(name, gracePeriodSeconds=0)


async def aborted(cluster, text):
    async def told():
        events = await cluster.items("/api/v1/namespaces/default/events?fieldSelector=reason%3DGangAborted")  # fmt: skip
        return any(text in event["message"] for event in events)

    await until(told)


async def test_freed_cards_are_kept_for_the_first_pod_and_the_commands_say_so(cluster, gpubus):
    timed = {"activeDeadlineSeconds": 3 * 3600}
    await cluster.create(pod("x", on="a", gpu=1), pod("y", on="a", gpu=1, spec=timed))
    await until_bound(cluster, "x", "y")
    for name, count in {"big": 2, "small1": 1, "small2": 1, "too-big": 3}.items():
        await cluster.create(pod(name, on="a", gpu=count))
    await cluster.refused("too-big", "too few GPUs")
    await end(cluster, "x")
    await cluster.refused("small1", "room is held for a pod that is ahead in the queue")
    items = json.loads(gpubus("queue", "-ojson"))["items"]
    assert [(item["position"], item["name"]) for item in items] == [(1, "big"), (2, "small1"), (3, "small2"), (None, "too-big")]  # fmt: skip
    assert items[0]["held"] == [{"node": "a", "gpus": [0, 1], "idle_gpus": 1}]
    assert "It should start within 3h, going by the deadlines" in " ".join(gpubus("why", "big").split())  # fmt: skip
    assert [line.count("within 3h") for line in gpubus("queue").splitlines()[1:5]] == [1, 0, 0, 0]
    why = " ".join(gpubus("why", "small2").split())
    assert "When it will start is unknown." in why
    assert "number 3 in the queue, behind default/big, default/small1" in why
    assert "Room is held for default/big on a" in why
    assert {p["node"] for p in json.loads(gpubus("plan", "-ojson"))["pods"]} == {None}
    await end(cluster, "y")
    await until_bound(cluster, "big")
    await end(cluster, "big")
    await until_bound(cluster, "small1", "small2")


async def test_two_gangs_that_would_split_the_cluster_run_in_turn(cluster, gpubus):
    first, second = gang("f", 2, gpu=2), gang("s", 2, gpu=2)
    await cluster.create(first[0], second[0])
    await cluster.refused("s0", "the gang lacks members")
    assert "the gang lacks 1 member(s), of the 2" in " ".join(gpubus("why", "s0").split())
    await cluster.create(first[1])
    await until_bound(cluster, "f0", "f1")
    await cluster.create(second[1])
    await cluster.refused("s1", "the gang waits until all of its members fit")
    assert "default/s (gang of 2)" in gpubus("queue")
    await until_bound(cluster, "f0", "f1")
    await end(cluster, "f0")
    await until_bound(cluster, "f1", "s0", "s1")


async def test_anti_affinity_spreads_a_gang_or_leaves_all_of_it_unbound(cluster):
    await cluster.create(*gang("m", 4, mem=1000, spec={"affinity": APART}))

    async def hopeless():
        return "need more than the end of other GPU pods" in (await cluster.http("/v1/queue"))[1]

    await until(hopeless)
    assert await bound(cluster) == {}
    await end(cluster, "m0", "m1", "m2", "m3")
    await cluster.create(*gang("g", 3, mem=1000, spec={"affinity": APART}))
    assert sorted((await until_bound(cluster, "g0", "g1", "g2")).values()) == ["a", "b", "c"]


async def test_no_member_is_bound_while_a_policy_forbids_the_binding_of_one(cluster):
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods/binding"]}  # fmt: skip
    policy = {"matchConstraints": {"resourceRules": [rule]}, "validations": [{"expression": "object.metadata.name != 'p2'"}]}  # fmt: skip
    named = {"metadata": {"name": "no"}}
    await cluster.api.call("POST", f"{POLICIES}ies", named | {"spec": policy})
    await cluster.api.call("POST", f"{POLICIES}ybindings", named | {"spec": {"policyName": "no", "validationActions": ["Deny"]}})  # fmt: skip

    async def in_force():
        binding = {"metadata": {"name": "p2"}, "target": {"name": "a"}}
        with pytest.raises(Exception, match="answered") as refusal:
            await cluster.api.call("POST", "/api/v1/namespaces/default/pods/p2/binding", binding)
        return "denied" in str(refusal.value)

    await until(in_force)
    await cluster.create(*gang("p", 3, gpu=1))
    await aborted(cluster, "p2 cannot be bound")
    assert await bound(cluster) == {}
    await cluster.api.call("DELETE", f"{POLICIES}ybindings/no")
    await until_bound(cluster, "p0", "p1", "p2")


async def test_workers_that_must_be_beside_their_leader_follow_it(cluster):
    term = {"labelSelector": {"matchLabels": {"role": "leader"}}, "topologyKey": "kubernetes.io/hostname"}  # fmt: skip
    leader, *workers = gang("w", 3, mem=1000)
    leader["metadata"]["labels"] |= {"role": "leader"}
    for worker in workers:
        worker["spec"]["affinity"] = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}  # fmt: skip
    await cluster.create(leader, *workers)
    assert len(set((await until_bound(cluster, "w0", "w1", "w2")).values())) == 1


async def test_a_volcano_group_is_enqueued_and_counts_its_head_without_gpus(cluster):
    path = "/apis/scheduling.volcano.sh/v1beta1/namespaces/default/podgroups"
    marker = {"scheduling.k8s.io/group-name": "job"}
    await cluster.create(*gang("v", 2, labels={}, annotations=marker, gpu=1))
    await cluster.refused("v1", "the gang's PodGroup does not exist")
    group = {"apiVersion": "scheduling.volcano.sh/v1beta1", "kind": "PodGroup", "metadata": {"name": "job"}, "spec": {"minMember": 3}}  # fmt: skip
    await cluster.api.call("POST", path, group)

    async def enqueued():
        return (await cluster.items(path))[0].get("status") == {"phase": "Inqueue"}

    await until(enqueued)
    assert await bound(cluster) == {}
    await cluster.create(pod("head", annotations=marker))
    await until_bound(cluster, "head", "v0", "v1")

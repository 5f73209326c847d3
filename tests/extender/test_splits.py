"""A gang goes to one scheduler. tests/e2e/test_routing.py has the API server's part."""

import asyncio

import pytest

from consumers.extender import admission, owners
from gpubus.doctor.preflight.checks import examine
from gpubus.doctor.preflight.gangs import splits
from tests.doctor.test_preflight import cluster
from tests.extender.test_people import CONTROLLER, OPERATOR, owned, serving
from tests.support import workloads as w
from tests.support.manifests import pod

IN_GROUP = {"scheduling.k8s.io/group-name": "g"}
LEAVE, OPT_IN = {"leave_schedulers": ("volcano",)}, {"routing": "opt-in"}
CPU, CARD, SHARE = pod(), pod(gpu=1), pod(mem=1000)


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    monkeypatch.setattr(admission, "_FOLLOW_S", 3600)
    monkeypatch.setattr(owners, "_READ_S", 3600)


def member(owner=None, scheduler="volcano", labels=None, marker=IN_GROUP, **options):
    made = pod(annotations=marker, spec={"schedulerName": scheduler}, **options)
    return owned(made, owner, **labels or {})


async def after(hook, manifest, routing=None):
    """The spec of a pod that no entry which fails closed has met."""
    labels = {"gpubus.io/webhook": routing} if routing else {}
    hook.stored["/api/v1/namespaces"] = {"metadata": {}, "items": [{"metadata": {"labels": labels}}]}  # fmt: skip
    return (await hook.admit(OPERATOR, manifest, "/left-out"))["spec"]


@pytest.mark.parametrize(
    ("settings", "namespace", "workers", "want"),
    [
        ({}, None, [CARD], "gpubus"),
        ({}, None, [pod(annotations={"gpu-fraction": "0.5"})], "gpubus"),
        ({}, None, [CPU], "volcano"),
        ({}, None, [owned(pod(gpu=1), **{"gpubus.io/webhook": "ignore"})], "volcano"),
        ({}, "ignore", [SHARE], "volcano"),
        ({"ignored_namespaces": ("default",)}, None, [SHARE], "volcano"),
        (LEAVE, None, [CARD], "volcano"),
        (LEAVE, None, [CARD, SHARE], "gpubus"),
        (OPT_IN, None, [CARD], "volcano"),
        (OPT_IN, "enabled", [CARD], "gpubus"),
    ],
)
async def test_a_head_goes_where_its_owners_workers_will(settings, namespace, workers, want):
    async with serving(**settings) as hook:
        head = member(await hook.apply("ann", w.ray_cluster(CPU, *workers)))
        assert await after(hook, head, namespace) == head["spec"] | {"schedulerName": want}


@pytest.mark.parametrize(("other", "routed"), [(SHARE, True), (CARD, False)])
async def test_whole_cards_leave_their_scheduler_only_beside_a_share(other, routed):
    async with serving(**LEAVE) as hook:
        ray = await hook.apply("ann", w.ray_cluster(CPU, CARD, other))
        spec = await after(hook, member(ray, gpu=1))
        found = spec["schedulerName"] == "gpubus", "tolerations" in spec, "affinity" not in spec
        assert found == (routed,) * 3


@pytest.mark.parametrize(
    ("options", "want"),
    [
        ({"scheduler": "kai-scheduler", "marker": {}, "labels": {"ray.io/cluster": "ray"}}, "gpubus"),
        ({"scheduler": "yunikorn", "marker": {}, "labels": {"applicationId": "a"}}, "gpubus"),
        ({"scheduler": "default-scheduler"}, "default-scheduler"),
        ({"labels": {"gpubus.io/webhook": "ignore"}}, "volcano"),
        ({"volcano.sh/vgpu-number": 1}, "volcano"),
    ],
)  # fmt: skip
async def test_which_heads_follow(options, want):
    async with serving() as hook:
        head = member(await hook.apply("ann", w.ray_cluster(CPU, CARD)), **options)
        assert (await after(hook, head))["schedulerName"] == want


async def test_a_launcher_follows_through_its_job_but_another_gang_of_a_job_set_does_not():
    template = pod(annotations=IN_GROUP)
    for top, want in ((w.mpi_job(CPU, CARD), "gpubus"), (w.job_set(template, CARD), "volcano")):
        async with serving() as hook:
            job = owned(w.batch_job(template), await hook.apply("ann", top))
            launcher = member(await hook.apply(CONTROLLER, job))
            assert (await after(hook, launcher))["schedulerName"] == want


@pytest.mark.parametrize(("gpus", "want"), [("2", "gpubus"), ("0", "volcano")])
async def test_a_bare_head_goes_by_its_pod_groups_resources(gpus, want):
    async with serving() as hook:
        await hook.apply("ann", w.pod_group(minResources={"cpu": "3", "nvidia.com/gpu": gpus}))
        assert (await after(hook, member()))["schedulerName"] == want


async def test_a_left_out_member_gets_its_affinity_though_nothing_can_be_read(monkeypatch):
    monkeypatch.setattr(admission, "_FOLLOW_S", 0.01)
    async with serving(**LEAVE) as hook:
        hook.trouble = asyncio.Future
        assert "affinity" in await after(hook, member(gpu=1))


@pytest.mark.parametrize(("total", "split"), [({}, True), ({"nvidia.com/gpumem": "1000"}, False)])
async def test_preflight_names_a_gang_whose_head_could_not_follow(total, split):
    async with serving() as hook:
        await hook.apply("ann", w.pod_group(minResources=total))
        other = {"scheduling.k8s.io/group-name": "cards"}
        gpus = [member(mem=1000), member(gpu=1, marker=other)]
        found = cluster(gpu_pods=gpus, gang_pods=[*gpus, member(name="head"), member(marker=other)])
        findings = repr(examine(found, [], await splits(found, hook)))
        assert ("default/g (head stays with volcano)" in findings) == split
        assert "default/cards" not in findings

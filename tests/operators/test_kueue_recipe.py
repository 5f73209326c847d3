"""What examples/kueue makes Kueue charge for each syntax, beside what gpubus books.

Kueue reads a Job's template as it was written, and a plain pod as the webhook left it. The real
Kueue v0.17.8 made the same charges as `charged` for each request of these tables, in both forms.
"""

import math
from collections import Counter
from pathlib import Path

import pytest
import yaml

from gpubus.inputs.nodes import GpuSpec
from pipeline.assignment import Load
from pipeline.manifests import RESOURCES
from pipeline.quantity import parse_quantity
from pipeline.routing import review
from tests.support.manifests import container, pod
from tests.support.site import Site

EXAMPLE = Path(__file__).parents[2] / "examples/kueue"
CONFIG = yaml.safe_load((EXAMPLE / "config.yaml").read_text())["resources"]
COVERED = {
    queue["metadata"]["name"]: set(queue["spec"]["resourceGroups"][0]["coveredResources"])
    for queue in yaml.safe_load_all((EXAMPLE / "queues.yaml").read_text())
    if queue["kind"] == "ClusterQueue"
}
GPU, MEMORY, CORES = "nvidia.com/gpu", "nvidia.com/total-gpumem", "nvidia.com/total-gpucores"
MIG, SLICE, VGPU = "nvidia.com/mig-1g.10gb", "nvidia.com/gpu-10gb", "nvidia.com/vgpu"
H100, H100_MIB = "NVIDIA H100 80GB HBM3", 81079
HALF = {"gpu-fraction": "0.5"}

SHARES = {
    "MiB": pod(mem=8000),
    "thousands of MiB": pod(mem="5k"),
    "MiB and cores on two cards": pod(gpu=2, mem=8192, cores=30),
    "a percentage": pod(percent=25),
    "a percentage of two cards": pod(gpu=2, percent=45),
    "a whole card with its size": pod(percent=100, cores=100),
    "gpushare": pod(gpushare=2),
    "gpushare on two cards": pod(gpu=2, gpushare=2),
    "arena's cores on two cards": pod(gpu=2, gpushare=2, **{"aliyun.com/gpu-core.percentage": 20}),
    "a slice": pod(**{SLICE: 1}),
    "a slice of two cards": pod(gpu=2, **{SLICE: 1}),
    "HAMi's other count": pod(mem=4000, **{VGPU: 1}),
    "HAMi's priority": pod(mem=4000, **{"nvidia.com/priority": 1}),
    "KAI's fraction beside its limits": pod(gpu=1, percent=50, annotations=HALF),
}
CARDS = {
    "whole cards": pod(gpu=2),
    "HAMi's other count alone": pod(**{VGPU: 2}),
    "a time-sliced name": pod(**{"nvidia.com/gpu.shared": 1}),
}
INSTANCES = {"instances": pod(**{MIG: 2}), "counted instances": pod(gpu=2, **{MIG: 2})}
TWICE = pod("p", container("a", gpu=1, mem=1000), container("b", gpu=1, mem=1000))
# The MiB that are charged for a template, charged for a plain pod, and booked.
MISCOUNTED = {
    "KAI's fraction": (pod(annotations=HALF), 0, 40540, 40539),
    "KAI's memory": (pod(annotations={"gpu-memory": "2000"}), 0, 2000, 2000),
    "HAMi's other count of two": (pod(mem=4000, **{VGPU: 2}), 4000, 8000, 8000),
    "a whole card": (pod(gpu=1), 0, 0, H100_MIB),
    "cores alone": (pod(cores=30), 0, 0, H100_MIB),
    "a unit": (pod(mem="16Gi"), 2**34, 2**34, 16384),
    "two containers": (TWICE, 4000, 4000, 2000),
}


def charged(manifest):
    sums, found = Counter(), Counter()
    for each in manifest["spec"]["containers"]:
        for name, amount in each["resources"]["limits"].items():
            if not name.startswith(tuple(CONFIG["excludeResourcePrefixes"])):
                sums[name] += parse_quantity(amount).value
    rules = {rule["input"]: rule for rule in CONFIG["transformations"]}
    for name, amount in sums.items():
        rule = rules.get(name, {"outputs": {name: 1}, "strategy": "Replace"})
        assert rule["strategy"] == "Replace"
        times = sums.get(rule.get("multiplyBy"), 1)
        for output, factor in rule["outputs"].items():
            found[output] += amount * times * parse_quantity(factor).value
    return Counter({name: math.ceil(amount) for name, amount in found.items()})


def both_forms(manifest):
    return charged(manifest), charged(review(manifest).pod)


def booked(manifest, *, mig=False):
    card = GpuSpec(model=H100, memory_mib=H100_MIB, reserved_mib=0, mig=mig)
    site, routed = Site([card, card]), review(manifest).pod
    site.submit([routed | {"metadata": routed["metadata"] | {"uid": "p"}}])
    return sum(site.view.ledger.get("p").loads.values(), Load())


@pytest.mark.parametrize("manifest", SHARES.values(), ids=SHARES)
def test_a_share_is_charged_what_is_booked(manifest):
    load = booked(manifest)
    for charge in both_forms(manifest):
        # Kueue rounds a percentage up, and gpubus rounds it down on each card.
        assert 0 <= charge[MEMORY] - load.memory_mib <= load.shares
        assert charge[CORES] == load.cores
        assert set(charge) <= COVERED["shares"]
        assert not set(charge) <= COVERED["cards"]


@pytest.mark.parametrize("manifest", CARDS.values(), ids=CARDS)
def test_whole_cards_are_counted_in_their_own_queue(manifest):
    cards = booked(manifest).memory_mib / H100_MIB
    assert both_forms(manifest) == ({GPU: cards}, {GPU: cards})
    assert GPU in COVERED["cards"]


@pytest.mark.parametrize("manifest", INSTANCES.values(), ids=INSTANCES)
def test_instances_are_counted_by_profile(manifest):
    instances = len(booked(manifest, mig=True).instances)
    for charge in both_forms(manifest):
        assert charge[MIG] == instances
        assert set(charge) <= COVERED["shares"]


def test_a_count_beside_one_instance_is_not_charged():
    manifest = pod(gpu=2, **{MIG: 1})
    assert [charge[MIG] for charge in both_forms(manifest)] == [1, 1]
    assert len(booked(manifest, mig=True).instances) == 2


@pytest.mark.parametrize("row", MISCOUNTED.values(), ids=MISCOUNTED)
def test_what_kueue_cannot_count(row):
    manifest, *expected = row
    charges = [charge[MEMORY] for charge in both_forms(manifest)]
    assert [*charges, booked(manifest).memory_mib] == expected


def test_no_resource_of_gpubus_blocks_a_job():
    for name in RESOURCES:
        assert set(charged(pod(**{name: 1}))) <= COVERED["shares"]

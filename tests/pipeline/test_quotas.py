"""Reading the peers' quota objects."""

import pytest

from pipeline.quotas import read_quota
from tests.support.quotas import GB, NOS, capped, elastic, manifest_of, typed


def hard(**spec):
    return manifest_of("v1", "ResourceQuota", "a", "cap", spec)


READINGS = {
    "plain MiB": (capped("a", mem=20000), {"memory_mib": 20000}, None),
    "as the API server rewrites 20000": (capped("a", mem="20k"), {"memory_mib": 20000}, None),
    "as it rewrites 2000000": (capped("a", mem="2M"), {"memory_mib": 2_000_000}, None),
    "a size": (capped("a", mem="16Gi"), {"memory_mib": 16384}, None),
    "zero is a limit": (capped("a", cores=0), {"cores": 0}, None),
    "gpushare's unit": (capped("a", gpushare=4), {"memory_mib": 4096}, None),
    "a part of a GB": (elastic("a", 0, "1500m"), {"memory_mib": 1536}, None),
    "a profile": (elastic("a", 0, 2, "nvidia.com/mig-1g.10gb.me"), {"1g.10gb+me": 2}, None),
    "a typo is no licence": (elastic("a", 0, "80GB"), {"memory_mib": 0}, "counts as 0"),
    "Ki": (capped("a", mem="16Ki"), {"memory_mib": 0}, "ambiguous"),
    "two keys": (capped("a", mem=9000, gpushare=4), {"memory_mib": 4096}, "the lower holds"),
    "min over max": (elastic("a", 9, 4), {"memory_mib": 4096}, "cut to its max"),
    "cpu": (elastic("a", 1, 2, "cpu"), {}, "does not enforce cpu"),
    "requests": (hard(hard={"requests.nvidia.com/gpu": 1}), {}, "left to Kubernetes"),
    "scopes": (hard(hard={"limits.nvidia.com/gpumem": 1}, scopes=["Terminating"]), {}, "scopes"),
    "misshapen": (manifest_of(NOS, "ElasticQuota", "a", "q", {"max": [GB]}), {}, "spec.max"),
}


@pytest.mark.parametrize(("manifest", "most", "problem"), READINGS.values(), ids=list(READINGS))
def test_a_limit_is_read_or_its_problem_is_named(manifest, most, problem):
    quota = read_quota(*typed(manifest), "GiB")
    assert quota.max == most
    assert problem in quota.problems[0] if problem else not quota.problems


def test_a_resource_quota_without_gpus_is_none_of_ours():
    assert read_quota(*typed(hard(hard={"limits.cpu": 4, "pods": 9})), "GiB") is None

"""`why` for what gpubus does not hand out."""

import pytest

from consumers.explain.foreign import not_ours, unserved_scheduler
from tests.support.manifests import decoded, pod

CLAIM = {"resourceClaims": [{"name": "g", "resourceClaimTemplateName": "one-gpu"}]}
CASES = {
    "volcano.sh/vgpu-number": ({}, "Only Volcano serves that"),
    "koordinator.sh/gpu-core": ({}, "Only Koordinator serves that"),
    "amd.com/gpu": ({}, "a device plugin have to serve amd.com/gpu. No node offers that"),
    "google.com/tpu": ({}, "google.com/tpu: 2"),
    "cpu": (CLAIM, "ResourceClaimTemplate one-gpu, which gpubus does not hand out"),
    "rdma/hca": ({}, "asks for no GPU"),
}


@pytest.mark.parametrize(("resource", "case"), CASES.items(), ids=list(CASES))
def test_it_says_what_is_asked_for_and_of_whom(resource, case):
    manifest = pod(spec=case[0])
    manifest["spec"]["containers"][0]["resources"] = {"limits": {resource: "2"}}
    answer = not_ours(decoded(manifest), (), [])
    assert case[1] in " ".join([answer.summary, *answer.notes])


def test_a_scheduler_that_has_never_looked_is_named():
    manifest = pod(spec={"schedulerName": "volcano"})
    manifest["metadata"]["creationTimestamp"] = "1970-01-01T00:01:00Z"
    assert unserved_scheduler(decoded(manifest), 61)[0].endswith("has not looked at it yet.")
    assert "nothing seems to serve that name" in unserved_scheduler(decoded(manifest), 99)[0]
    manifest["status"] = {"conditions": [{"type": "PodScheduled", "status": "False"}]}
    assert unserved_scheduler(decoded(manifest), 99) == []

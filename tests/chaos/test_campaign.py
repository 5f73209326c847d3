"""A short campaign. It may share its machine, so the targets of time are left to the full one.

Assert that something happened only if `Report.short_of` counts it, as the campaign waits for that.
"""

import pytest

from benchmarks.chaos.campaign import run_campaign
from benchmarks.chaos.plan import LANES, ROLL_BACK
from benchmarks.chaos.settings import Settings


@pytest.mark.timeout(1800)
async def test_every_kind_of_fault_bites_and_every_pod_is_safely_bound(tmp_path):
    counts = {
        "faults": 0,
        "pods": 1,
        "preemptions": 1,
        "gangs": 10,
        "requeues": 2,
        "largest_gang": 8,
    }
    times = {"minutes": 15, "calm_s": 0, "spell_s": 0}
    settings = Settings(**counts, **times, pods_per_s=5, nodes=8, roll_back=False)
    report = await run_campaign(settings, tmp_path)
    assert report.unsafe() == [], report.text()
    assert report.short_of() == [], report.text()
    assert report.faults.keys() == LANES.keys() - {ROLL_BACK}
    workload, bound = report.workload, report.scene.auditor.bound_at
    assert workload.plain_asked_at
    assert len(bound) >= workload.created - workload.withdrawn
    assert report.scene.auditor.gangs.outcomes["ran"]
    assert report.scene.auditor.starts.large()
    assert report.scene.auditor.batch.restarts

"""The benchmark of teams, on a small trace of bursts."""

import random

import pytest

from benchmarks.team_waits import measure, parts_of
from gpubus.inputs.jobs import load_jobs


@pytest.mark.parametrize("kind", ["Team", "ElasticQuota"])
def test_every_job_ends_and_borrowing_waits_less_than_fixed_caps(tmp_path, kind):
    pick, rows = random.Random(1), ["job,team,submit_s,duration_s,pods,gpus_per_pod"]
    for number in range(120):
        pods, gpus = pick.choice([(1, 1)] * 6 + [(1, 2), (1, 4), (1, 8), (2, 8)])
        team, length = "abcd"[number // 20 % 4], pick.randrange(600, 14400)
        rows.append(f"j{number},{team},{1 + number * 300},{length},{pods},{gpus}")
    (tmp_path / "jobs.csv").write_text("\n".join(rows))
    jobs = load_jobs(tmp_path / "jobs.csv")
    assert sum(parts_of(jobs, 99).values()) == 99
    caps, lending = (measure(jobs, 85, "binpack", kind, arm) for arm in ("caps", "saved"))
    assert (caps.ended, caps.evictions, lending.ended) == (120, 0, 120)
    assert lending.evictions
    assert lending.waits.mean_hours < caps.waits.mean_hours

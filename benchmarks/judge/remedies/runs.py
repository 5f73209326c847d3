"""The clusters on which a remedy is checked."""

import asyncio
from dataclasses import replace

from benchmarks.judge.case import Case
from benchmarks.judge.in_process import InProcessDriver, gate_of
from benchmarks.judge.live import LiveDriver, on_one_stack
from benchmarks.judge.remedies.cases import Trial
from benchmarks.judge.remedies.check import Result, check


def in_process(trial: Trial) -> Result:
    return asyncio.run(check(trial, InProcessDriver(trial.case, gate_of(trial.case))))


def live(trial: Trial) -> Result:
    """A remedy may name any node or pod of its cluster, so each case has a stack to itself."""
    results = []

    async def use(case: Case, driver: LiveDriver) -> None:
        earliest = min(trial.earliest, len(case.steps) - 1)
        results.append(await check(replace(trial, case=case, earliest=earliest), driver))

    on_one_stack([trial.case.for_live_run()], use)
    return results[0]

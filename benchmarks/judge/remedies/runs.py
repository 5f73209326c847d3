"""The clusters on which a remedy is checked."""

import asyncio
from dataclasses import replace

from benchmarks.judge.case import Case, Json
from benchmarks.judge.in_process import InProcessDriver, gate_of
from benchmarks.judge.live import LiveDriver, on_one_stack
from benchmarks.judge.remedies.cases import Trial
from benchmarks.judge.remedies.check import Result, check
from benchmarks.judge.review import Finding


def in_process(trial: Trial) -> Result:
    """It is played a second time, with the answer given and no question put to the scheduler."""
    case = trial.case
    result = asyncio.run(check(trial, InProcessDriver(case, gate_of(case))))

    class Unasked(InProcessDriver):
        async def why(self, key: str) -> Json:
            return result.answer

    if result.remedy:
        control = asyncio.run(check(trial, Unasked(case, gate_of(case))))
        if control.outcome.record != result.outcome.record:
            text = "the scheduler acts otherwise once it has been asked why"
            result.findings.insert(0, Finding("disturbed", text))
    return result


def live(trial: Trial) -> Result:
    """A remedy may name any node or pod of its cluster, so each case has a stack to itself."""
    results = []

    async def use(case: Case, driver: LiveDriver) -> None:
        earliest = min(trial.earliest, len(case.steps) - 1)
        results.append(await check(replace(trial, case=case, earliest=earliest), driver))

    on_one_stack([trial.case.for_live_run()], use)
    return results[0]

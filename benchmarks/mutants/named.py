"""Faults that a whole suite once missed. They are in every sample, and all have to be caught."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.mutants.mutations import Mutant

_NAMED = {
    "fewest cards no longer go first": (
        "consumers/scheduler/order.py",
        "job.cards if standing >= Standing.PROMOTED else 0",
        "job.cards if standing is Standing.PROMOTED else 0",
    ),
    "two teams share one line": (
        "consumers/scheduler/lines.py",
        "Party(self.priority, self.pods[0].payer, ",
        "Party(self.priority, self.pods[0].payer._replace(namespace=''), ",
    ),
    "succeeded members stand in for waiting ones": (
        "consumers/scheduler/gates.py",
        "replace(gang, succeeded={}).lacks(there)",
        "gang.lacks(there)",
    ),
    "the pause after an abort never grows": (
        "consumers/scheduler/gang_plans.py",
        "_FIRST_PAUSE_S * 2 ** min(count - 1, 10)",
        "_FIRST_PAUSE_S",
    ),
    "a pod under two budgets is chosen": (
        "consumers/state/budgets.py",
        "if len(found) > 1:",
        "if False:",
    ),
}


def named_mutants() -> Iterator[Mutant]:
    for name, (file, old, new) in _NAMED.items():
        path = Path(file)
        source = path.read_bytes() if path.exists() else b""
        if source.count(old.encode()) != 1:
            raise SystemExit(
                f'The fault "{name}" cannot be planted, as {file} does not have `{old}` exactly '
                "once. Bring its pattern in benchmarks/mutants/named.py up to date."
            )
        start = source.index(old.encode())
        line = source.count(b"\n", 0, start) + 1
        end = start + len(old.encode())
        yield Mutant(path, source, start, end, new.encode(), name, range(line, line + 1))

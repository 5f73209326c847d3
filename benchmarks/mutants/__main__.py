"""python -m benchmarks.mutants: see docs/contributing.md."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import pytest

from benchmarks.mutants.mutations import Mutant, mutants_of, sample
from benchmarks.mutants.named import named_mutants
from benchmarks.mutants.runner import PYTEST_OPTIONS, Runner

_TARGETS = ("consumers/scheduler/**/*.py", "consumers/placement/trial.py")
_FAST_TESTS = [
    "scheduler",
    "judge/test_in_process.py",
    "explain",
    "controllers",
    "extender",
    "replay",
    "placement/test_replicas.py",
]
_LEAST_CAUGHT = 0.9


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.mutants", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=1, help="of the sample (default: 1)")
    add("--sample", type=int, default=200, metavar="N", help="plant so many faults (default: 200)")
    add("--only", type=Path, action="append", metavar="FILE", help="plant them in this file alone")
    add("--seconds", type=float, default=30, help="of tests for each fault (default: 30)")
    add("--in-place", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    targets = sorted(path for pattern in _TARGETS for path in Path().glob(pattern))
    if strangers := set(options.only or ()) - set(targets):
        parser.error(f"{min(strangers)} is not a file of {' or '.join(_TARGETS)}")
    if options.sample < 1:
        parser.error("--sample has to be at least 1")
    named = [each for each in named_mutants() if not options.only or each.path in options.only]
    if not options.in_place:
        return _in_a_copy()
    possible = [mutant for path in options.only or targets for mutant in mutants_of(path)]
    drawn = sample(possible, options.seed, options.sample - len(named))
    print(f"Planting {len(named)} named faults and {len(drawn)} of {len(possible)} others.")
    return _run(named, drawn, options.seconds)


def _in_a_copy() -> int:
    with tempfile.TemporaryDirectory(prefix="mutants-") as copy:
        shutil.copytree(".", copy, ignore=shutil.ignore_patterns(".*"), dirs_exist_ok=True)
        command = [sys.executable, "-u", "-m", "benchmarks.mutants", "--in-place", *sys.argv[1:]]
        return subprocess.call(command, cwd=copy, env=os.environ | {"PYTHONHASHSEED": "0"})


def _run(named: list[Mutant], drawn: list[Mutant], budget_s: float) -> int:
    planted, caught = Counter[str](), Counter[str]()

    def done(mutant: Mutant, was_caught: bool) -> None:
        kind = "named" if mutant in named else mutant.kind
        planted[kind] += 1
        caught[kind] += was_caught
        if not was_caught:
            print(mutant.diff, end="\n\n")

    folders = [f"tests/{name}" for name in _FAST_TESTS]
    if pytest.main([*PYTEST_OPTIONS, *folders], [Runner([*named, *drawn], budget_s, done)]):
        return 2
    print(", ".join(f"{kind} {caught[kind]}/{count}" for kind, count in planted.most_common()))
    print(f"The fast tests caught {caught.total()} of {planted.total()}.")
    return int(caught.total() < _LEAST_CAUGHT * planted.total() or caught["named"] < len(named))


if __name__ == "__main__":
    sys.exit(main())

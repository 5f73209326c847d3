"""`make mutants` on a toy project, whose survivors are known."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.mutants.mutations import mutants_of, sample
from benchmarks.mutants.named import named_mutants

TOY = '''
STEP = 1
UNUSED = True


def count_to(end: int | None = None) -> int | None:
    """A docstring."""
    assert end > 0
    at = 0
    while at < end:
        at += STEP
    return min(at, 9)


_KEPT, _A_SLICE = 8, 16
'''
RUN = """
import pathlib, pytest
from benchmarks.mutants.mutations import mutants_of
from benchmarks.mutants.runner import PYTEST_OPTIONS, Runner
mutants = list(mutants_of(pathlib.Path("toy.py")))
done = lambda mutant, caught: caught or print(mutant.diff.splitlines()[-1])
raise SystemExit(pytest.main(PYTEST_OPTIONS, [Runner(mutants, 9, done)]))
"""


def run(folder, test):
    (folder / "toy.py").write_text(TOY)
    (folder / "test_toy.py").write_text(f"from toy import count_to\ndef test(): assert {test}")
    env = os.environ | {"PYTHONPATH": str(Path.cwd()), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-c", RUN]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=120)


def test_failures_and_hangs_are_catches_and_the_rest_survive(tmp_path):
    found = run(tmp_path, "count_to(3) == 3").stdout.strip().splitlines()
    assert found == ["+ UNUSED = (False)", "+ at = (1)", "+ return min(at, (10))"]


def test_nothing_counts_as_caught_if_a_test_fails_by_itself(tmp_path):
    first, *survivors = run(tmp_path, "count_to(3) == 4").stdout.strip().splitlines()
    assert first == "test_toy.py::test fails with no fault planted, so it is left out."
    assert len(survivors) == len(list(mutants_of(tmp_path / "toy.py")))


def test_only_behaviour_is_changed_and_a_sample_follows_its_seed(tmp_path):
    (path := tmp_path / "toy.py").write_text(TOY)
    mutants = list(mutants_of(path))
    assert {each.source.count(b"\n", 0, each.start) + 1 for each in mutants} == {
        2,
        3,
        9,
        10,
        11,
        12,
    }
    assert sample(mutants, 1, 5) == sample(mutants[::-1], 1, 5) != sample(mutants, 2, 5)


def test_a_named_fault_that_no_longer_applies_is_an_error(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match='"fewest cards no longer go first" cannot be planted'):
        list(named_mutants())

"""A pytest plugin that collects the tests once, and forks for each mutant.

Limits are on CPU time, so a busy machine cannot make a survivor look like a hang.
"""

import gc
import multiprocessing
import os
import signal
import sys
import time
from bisect import bisect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path
from types import CodeType, FunctionType

import pytest
from _pytest.runner import runtestprotocol
from coverage import Coverage

from benchmarks.mutants.mutations import Mutant

PYTEST_OPTIONS = ["-qq", "--assert=plain", "--tb=no", "-p", "no:cacheprovider"]
_STACK_FIXTURES = {"plane", "kafka", "stack"}
_FORK = multiprocessing.get_context("fork")

Reached = dict[tuple[Path, int], set[str]]
"""By file and line, the tests that run it."""


class Runner:
    def __init__(
        self, mutants: Sequence[Mutant], budget_s: float, done: Callable[[Mutant, bool], None]
    ) -> None:
        """`done` is told of each mutant, and whether it was caught within the budget."""
        self._mutants, self._budget_s, self._done = mutants, budget_s, done
        self._items: dict[str, pytest.Item] = {}
        self._seconds: dict[str, float] = {}
        self._reached: Reached = {}

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        if session.testsfailed:
            pytest.exit("The tests cannot be collected; `make test` shows why.")
        self._items = {
            item.nodeid: item
            for item in session.items
            if _STACK_FIXTURES.isdisjoint(getattr(item, "fixturenames", ()))
        }
        functions = [each for each in gc.get_objects() if type(each) is FunctionType]
        gc.freeze()
        receiver, sender = _FORK.Pipe(duplex=False)
        (child := _FORK.Process(target=lambda: sender.send(self._trace()))).start()
        sender.close()
        self._seconds, self._reached, failed = receiver.recv()
        child.join()
        for name in failed:
            print(f"{name} fails with no fault planted, so it is left out.")
            for names in self._reached.values():
                names.discard(name)
        for mutant in self._mutants:
            self._done(mutant, self._caught(mutant, functions))
        return True

    def _trace(self) -> tuple[dict[str, float], Reached, list[str]]:
        """Run all tests once. Returns their CPU times, the lines they reach, and the failures."""
        paths = {mutant.path for mutant in self._mutants}
        coverage = Coverage(data_file=None, config_file=False, include=list(map(str, paths)))
        seconds, failed = {}, []
        with coverage.collect():
            for name, run in self._runs(list(self._items)):
                coverage.switch_context(name)
                began = time.process_time()
                failed += [] if run() else [name]
                seconds[name] = time.process_time() - began
        data = coverage.get_data()
        reached = {
            (path, line): set(names)
            for path in paths
            for line, names in data.contexts_by_lineno(str(path.resolve())).items()
        }
        return seconds, reached, failed

    def _caught(self, mutant: Mutant, functions: Sequence[FunctionType]) -> bool:
        lines = mutant.lines or range(mutant.source.count(b"\n") + 1)
        names = set[str]().union(*(self._reached.get((mutant.path, n), ()) for n in lines))
        if not (names or mutant.lines):  # A file of definitions alone.
            names = names.union(*self._reached.values())
        quickest = sorted(names, key=self._seconds.__getitem__)
        spent = list(accumulate(map(self._seconds.__getitem__, quickest)))
        if not (quickest := quickest[: bisect(spent, self._budget_s)]):
            return False
        swaps = _swaps(mutant, functions)
        run = partial(self._warm, swaps) if swaps else self._cold
        mutant.path.write_bytes(mutant.mutated)
        try:
            (child := _FORK.Process(target=run, args=[quickest])).start()
            child.join()
        finally:
            mutant.path.write_bytes(mutant.source)
        return child.exitcode != 0

    def _warm(self, swaps: dict[FunctionType, CodeType], names: Sequence[str]) -> None:
        for function, code in swaps.items():
            function.__code__ = code
        for name, run in self._runs(names):
            self._limit([name], 2)
            if not run():
                os._exit(1)

    def _cold(self, names: Sequence[str]) -> None:
        self._limit(names, 30)
        for output in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), output)
        command = [sys.executable, "-B", "-m", "pytest", "-x", *PYTEST_OPTIONS, *names]
        os.execv(sys.executable, command)

    def _limit(self, names: Sequence[str], spare_s: float) -> None:
        """The signal ends the process, so a hang counts as a catch."""
        signal.setitimer(signal.ITIMER_PROF, spare_s + 5 * sum(self._seconds[n] for n in names))

    def _runs(self, names: Sequence[str]) -> Iterator[tuple[str, Callable[[], bool]]]:
        items = [self._items[name] for name in names]
        for item, following in zip(items, [*items[1:], None], strict=True):
            yield item.nodeid, partial(_passes, item, following)


def _passes(item: pytest.Item, following: pytest.Item | None) -> bool:
    return not any(each.failed for each in runtestprotocol(item, log=False, nextitem=following))


def _swaps(mutant: Mutant, functions: Sequence[FunctionType]) -> dict[FunctionType, CodeType]:
    """The new code of its file's functions, or none if the file has to be imported anew."""
    if mutant.lines is None:
        return {}
    file = str(mutant.path.resolve())
    codes = [compile(mutant.mutated, file, "exec")]
    for code in codes:
        codes += (each for each in code.co_consts if isinstance(each, CodeType))
    by_place = {(code.co_qualname, code.co_firstlineno): code for code in codes}
    swaps = {
        function: by_place[old.co_qualname, old.co_firstlineno]
        for function in functions
        if (old := function.__code__).co_filename == file and "<" not in old.co_qualname
    }
    return swaps if all(f.__code__.co_freevars == c.co_freevars for f, c in swaps.items()) else {}

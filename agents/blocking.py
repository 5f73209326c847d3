"""Calls into C that may never return."""

import asyncio
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from agents.errors import ReadError

T = TypeVar("T")
_Job = tuple[Callable[[], Any], "Future[Any]"]

MAX_STUCK_THREADS = 4
_STEPS = 10


class BlockingCalls:
    """Runs one call at a time in a thread, and leaves behind a thread that gets stuck.

    An executor will not do: it joins its threads at exit, so a hung driver would hang SIGTERM.
    """

    def __init__(self, what: str, timeout_s: float) -> None:
        self._what = what
        self._timeout_s = timeout_s
        self._jobs: queue.SimpleQueue[_Job | None] | None = None
        self._stuck: list[Future[Any]] = []
        self._turn = asyncio.Lock()

    async def run(self, call: Callable[[], T]) -> T:
        async with self._turn:
            self._stuck = [future for future in self._stuck if not future.done()]
            if len(self._stuck) >= MAX_STUCK_THREADS:
                raise self._hung()
            if self._jobs is None:
                self._jobs = queue.SimpleQueue()
                threading.Thread(target=_work, args=[self._jobs], daemon=True).start()
            future: Future[T] = Future()
            self._jobs.put((call, future))
            answer = asyncio.wrap_future(future)
            try:
                # In steps, so that time in which our own process was frozen counts as one of them.
                for _ in range(_STEPS):
                    await asyncio.wait([answer], timeout=self._timeout_s / _STEPS)
                    if answer.done():
                        return answer.result()
                raise self._hung()
            finally:
                answer.cancel()
                if not future.done():
                    self._stuck.append(future)
                    self.close()

    def close(self) -> None:
        """Let the thread end once its call returns."""
        if self._jobs is not None:
            self._jobs.put(None)
            self._jobs = None

    def _hung(self) -> ReadError:
        return ReadError(
            f"{self._what} has not answered in {self._timeout_s:g} s; "
            "look for driver errors in dmesg"
        )


def _work(jobs: "queue.SimpleQueue[_Job | None]") -> None:
    for call, future in iter(jobs.get, None):
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except Exception as error:  # noqa: BLE001 (the caller gets it)
                future.set_exception(error)

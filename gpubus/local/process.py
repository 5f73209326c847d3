"""Child processes that cannot outlive us."""

import asyncio
import contextlib
import ctypes
import random
import signal
import socket
import subprocess
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pipeline.errors import GpubusError

HOST = "127.0.0.1"
_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl
_given_ports: set[int] = set()
_claims: list[socket.socket] = []
_CLAIMS_KEPT = 64


def free_port() -> int:
    """A loopback port that is free, and that this process has not been given before.

    It is below the range of outgoing connections, one of which could take it before its
    program listens, or while that restarts.
    """
    for port in random.SystemRandom().sample(range(20000, 32000), 1000):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind((HOST, port))
            if port not in _given_ports:
                _claim(port)
                _given_ports.add(port)
                return port
    raise GpubusError(f"no port from 20000 to 32000 is free on {HOST}; stop what holds them")


def _claim(port: int) -> None:
    """Keep a stack that starts beside this one off the port. Raises OSError if it came first."""
    with contextlib.ExitStack() as failing:
        claim = failing.enter_context(socket.socket(socket.AF_UNIX))
        claim.bind(f"\0gpubus-port-{port}")
        failing.pop_all()
    _claims.append(claim)
    if len(_claims) > _CLAIMS_KEPT:
        _claims.pop(0).close()


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


@dataclass(eq=False, repr=False)  # The environment may hold passwords.
class Child:
    """A program that logs to `<folder>/<name>.log` and notes its id in `<name>.pid`."""

    name: str
    command: Sequence[str | Path]
    folder: Path
    env: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        self.log = self.folder / f"{self.name}.log"
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def exit_code(self) -> int | None:
        return self._process.poll() if self._process else None

    @property
    def pid(self) -> int:
        assert self._process is not None
        return self._process.pid

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self.env,
                # Ctrl-C reaches us alone, and the kernel ends the child even if we are killed.
                start_new_session=True,
                preexec_fn=die_with_parent,
            )
        (draft := self.log.with_suffix(".new")).write_text(str(self._process.pid))
        draft.replace(self.log.with_suffix(".pid"))  # Nobody reads it half written.

    def send(self, number: signal.Signals) -> None:
        assert self._process is not None
        self._process.send_signal(number)

    def stop(self) -> None:
        """Kill it at once: nothing that the local stack stores is kept."""
        if self._process is not None:
            self._process.kill()
            self._process.wait(timeout=30)
            self._process = None
            self.log.with_suffix(".pid").unlink(missing_ok=True)

    async def wait_until(
        self, ready: Callable[[], Awaitable[bool]], timeout_s: float = 120
    ) -> None:
        deadline = time.monotonic() + timeout_s
        while True:
            code = self.exit_code
            if await ready():
                return
            if code is not None:
                raise self.failure(f"exited with status {code}")
            if time.monotonic() > deadline:
                raise self.failure(f"was not ready in {timeout_s:g} s")
            await asyncio.sleep(0.1)

    async def finish(self, timeout_s: float = 120) -> None:
        """Wait for it to end with status 0."""

        async def succeeded() -> bool:
            return self.exit_code == 0

        await self.wait_until(succeeded, timeout_s)

    def failure(self, what: str) -> GpubusError:
        last = self.log.read_text(errors="replace").strip().rpartition("\n")[2]
        return GpubusError(f"{self.name} {what} ({last[:400]}); see {self.log}")

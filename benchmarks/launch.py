"""Runs `gpubus up` from a script: for the demo, tests and benchmarks."""

import contextlib
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gpubus.local.process import die_with_parent
from gpubus.stack_file import RUN_DIR, STACK_FILE, StackInfo, read_stack_file
from pipeline.errors import GpubusError

_FIRST_RUN_S = 1800


@dataclass(frozen=True)
class LaunchedStack:
    folder: Path
    info: StackInfo
    process: subprocess.Popen[bytes]

    def pid(self, child: str) -> int:
        """The process id of one of the stack's children, such as `server` or `kafka`."""
        return int((self.folder / RUN_DIR / f"{child}.pid").read_text())

    def kubectl(self, *arguments: str, stdin: str = "") -> str:
        cache = f"--cache-dir={self.folder / RUN_DIR / 'kubectl'}"
        command = [self.info.kubectl, f"--kubeconfig={self.info.kubeconfig}", cache, *arguments]
        result = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=120)
        if result.returncode:
            raise GpubusError(f"kubectl {arguments[0]} failed: {result.stderr.strip()}")
        return result.stdout


@contextlib.contextmanager
def launched_stack(
    folder: Path, *flags: str, python: Path | None = None
) -> Iterator[LaunchedStack]:
    """A stack that is ready, in a folder of its own. It is stopped on the way out.

    With another `python`, it is the gpubus that is installed there, whatever the current folder.
    """
    interpreter = [str(python), "-P"] if python else [sys.executable]
    process = subprocess.Popen(
        [*interpreter, "-m", "gpubus", "up", f"--dir={folder}", *flags],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        preexec_fn=die_with_parent,
    )
    try:
        deadline = time.monotonic() + _FIRST_RUN_S
        while not (folder / STACK_FILE).exists():
            if process.poll() is not None or time.monotonic() > deadline:
                raise GpubusError("the local stack did not start; its own message is above")
            time.sleep(0.1)
        yield LaunchedStack(folder, read_stack_file(folder), process)
    finally:
        process.send_signal(signal.SIGINT)
        try:
            process.wait(timeout=60)
        finally:
            process.kill()

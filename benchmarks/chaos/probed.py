"""The `gpubus` command, which on SIGUSR1 writes a census of its objects to a file."""

import os
import signal
import threading
from pathlib import Path

from benchmarks.chaos.census import take_census
from gpubus.__main__ import main as gpubus
from pipeline.events import encode

FILE_VARIABLE = "CHAOS_CENSUS_FILE"


def _write() -> None:
    path = Path(os.environ[FILE_VARIABLE])
    draft = path.with_suffix(".new")
    draft.write_bytes(encode(take_census()))
    draft.replace(path)


def main() -> None:
    signal.signal(signal.SIGUSR1, lambda *_: threading.Thread(target=_write, daemon=True).start())
    gpubus()


if __name__ == "__main__":
    main()

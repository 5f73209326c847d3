"""The program of the smoke test's pod, which gets this file's text. It prints what it sees."""

import json
import os
from pathlib import Path

import pynvml


def cards() -> list[str]:
    """The UUIDs of the cards whose device files open, whatever the variables say."""
    pynvml.nvmlInit()
    opened = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            card = pynvml.nvmlDeviceGetHandleByIndex(index)
            os.close(os.open(f"/dev/nvidia{pynvml.nvmlDeviceGetMinorNumber(card)}", os.O_RDWR))
        except (OSError, pynvml.NVMLError):
            continue
        opened.append(pynvml.nvmlDeviceGetUUID(card))
    return opened


def report() -> str:
    try:
        return json.dumps({"cards": cards()})
    except pynvml.NVMLError as error:
        return json.dumps({"cards": [], "driver_error": str(error)})


if __name__ == "__main__":
    Path("/dev/termination-log").write_text(report())

"""`python -m gpubus.holder`. It is no subcommand, so that it loads none of their libraries."""

import argparse
import asyncio
import contextlib
import logging
import signal
import sys
from functools import partial
from pathlib import Path

from agents.plugin.holder import Holder
from agents.plugin.line import ask_at
from pipeline.errors import GpubusError


def parser() -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(
        prog="python -m gpubus.holder",
        description="Be this node's device plugin, for `gpubus agent --holder`.",
    )
    flags.add_argument(
        "--state-dir", type=Path, default=Path("/var/lib/gpubus"), help="The same as the agent's."
    )
    flags.add_argument(
        "--device-plugin-dir",
        type=Path,
        default=Path("/var/lib/kubelet/device-plugins"),
        help="The folder of the device plugins' sockets.",
    )
    flags.add_argument("--log-level", choices=("debug", "info", "warning", "error"), default="info")
    return flags


async def _until_signal(holder: Holder) -> None:
    task = asyncio.ensure_future(holder.run())
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    with contextlib.suppress(asyncio.CancelledError):
        await task


def main() -> None:
    flags = parser().parse_args()
    logging.basicConfig(
        level=flags.log_level.upper(), format="%(asctime)s %(levelname)s %(message)s"
    )
    holder = Holder(flags.device_plugin_dir, partial(ask_at, flags.state_dir))
    try:
        asyncio.run(_until_signal(holder))
    except GpubusError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()

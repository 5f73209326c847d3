"""Keeps the MPS daemon running. It is a process of its own, so that it outlasts the agent."""

import asyncio
import contextlib
import logging
import os
import re
import shutil
import threading
from asyncio.subprocess import DEVNULL, Process
from pathlib import Path

import pynvml

from agents.blocking import BlockingCalls
from agents.mps import Mps
from agents.nvml_calls import reading, supported
from pipeline.errors import GpubusError, UsageError
from pipeline.tasks import wait_at_most

log = logging.getLogger(__name__)

_MISSES = 3
"""After so many failures in a row, of probes or of starts, the daemon counts as down."""
_PROBE_LINE = re.compile(
    rb"\] (Accepting connection\.\.\.|NEW UI|UI closed|Cmd:get_default_active\w+|[\d.]+)$"
)
"""In the foreground the daemon logs to its output, and five lines for each probe."""
_SELINUX = Path("/sys/fs/selinux/enforce")
_SHARED_LABEL = b"system_u:object_r:container_file_t:s0"
_NVML_TIMEOUT_S = 60.0
_VOLTA = 7
"""Its compute capability."""


async def supervise_daemon(mps: Mps, probe_s: float = 2.0, *, multi_user: bool = True) -> None:
    """Run until cancelled, starting the daemon again whenever it exits or stops answering."""
    _prepare(mps)
    if await mps.trouble() is None:
        raise GpubusError(f"an MPS daemon already serves {mps.pipes}; stop it, or leave it to run")
    with contextlib.closing(BlockingCalls("NVML", _NVML_TIMEOUT_S)) as driver:
        visible, before_volta = await driver.run(_read_cards)
    env = mps.environment() | visible
    option = await mps.multi_user_option() if multi_user and not before_volta else None
    log.info("MPS will serve %s", "all Unix users" if option else "one Unix user at a time")
    false_starts = 0
    while false_starts < _MISSES:
        daemon = await _start(mps, env, option)
        try:
            answered, cause = await _watch(mps, daemon, probe_s)
        except asyncio.CancelledError:
            await mps.command("quit")
            await _exits_within(daemon, mps.timeout_s)
            raise
        finally:
            # Its servers are left alone, since running containers depend on them.
            with contextlib.suppress(ProcessLookupError):
                daemon.kill()
            await _exits_within(daemon, mps.timeout_s)
        false_starts = 0 if answered else false_starts + 1
        log.warning("the MPS daemon is down: %s", cause)
    raise GpubusError(
        f"the MPS daemon does not start ({cause}); see its output above, or its log in {mps.logs}"
    )


def _read_cards() -> tuple[dict[str, str], bool]:
    """The variables that hide MIG cards, and whether a card is too old for several users.

    CUDA hides every whole card from a process that can see a MIG instance.
    """
    with contextlib.suppress(pynvml.NVMLError), contextlib.ExitStack() as stack:
        pynvml.nvmlInit()
        stack.callback(pynvml.nvmlShutdown)
        cards = list(map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount())))
        modes = [supported(pynvml.nvmlDeviceGetMigMode, card) for card in cards]
        plain = [card for card, mode in zip(cards, modes, strict=True) if not (mode and mode[0])]
        visible = {"CUDA_VISIBLE_DEVICES": ",".join(map(pynvml.nvmlDeviceGetUUID, plain))}
        levels = (reading(pynvml.nvmlDeviceGetCudaComputeCapability, card) for card in plain)
        before_volta = any(level and level[0] < _VOLTA for level in levels)
        return visible if len(plain) < len(cards) else {}, before_volta
    return {}, False


async def _start(mps: Mps, env: dict[str, str], option: str | None) -> Process:
    source, sink = os.pipe()
    # It reads on for as long as a server, which may outlast the daemon, holds the pipe.
    threading.Thread(target=_relay, args=[source], daemon=True).start()
    try:
        return await asyncio.create_subprocess_exec(
            *filter(None, (mps.control, "-f", option)),
            stdin=DEVNULL,
            stdout=sink,
            stderr=sink,
            env=env,
            start_new_session=True,
        )
    finally:
        os.close(sink)


def _relay(source: int) -> None:
    with os.fdopen(source, "rb") as lines:
        for line in lines:
            if not _PROBE_LINE.search(line):
                os.write(2, line)


def _prepare(mps: Mps) -> None:
    if shutil.which(mps.control) is None:
        raise GpubusError(
            f"{mps.control} was not found; run this on a node with NVIDIA's driver, "
            "or name the program with --mps-control"
        )
    try:
        mps.logs.mkdir(parents=True, exist_ok=True)
        for shared in (mps.pipes, mps.shared_memory):
            shared.mkdir(exist_ok=True)
            shared.chmod(0o1777)  # Containers run as any user.
            if _SELINUX.exists():  # Each container has an SELinux label of its own.
                os.setxattr(shared, "security.selinux", _SHARED_LABEL)
    except OSError as error:
        raise UsageError(
            f"--mps-dir: cannot write to {mps.folder} ({error.strerror}); choose another"
        ) from error


async def _watch(mps: Mps, daemon: Process, probe_s: float) -> tuple[bool, str]:
    """Returns when the daemon has failed: whether it ever answered, and how it failed."""
    answered, misses = False, 0
    while not await _exits_within(daemon, probe_s):
        if cause := await mps.trouble():
            if (misses := misses + 1) >= _MISSES:
                return answered, cause
            continue
        if not answered:
            log.info("the MPS daemon serves %s", mps.pipes)
        answered, misses = True, 0
    return answered, f"it exited with status {daemon.returncode}"


async def _exits_within(daemon: Process, seconds: float) -> bool:
    await wait_at_most(seconds, daemon.wait())
    return daemon.returncode is not None

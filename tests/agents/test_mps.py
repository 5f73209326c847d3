"""`gpubus mps`, with a stand-in for NVIDIA's control program."""

import contextlib
import os
import signal
import subprocess
import sys

import psutil
import pynvml
import pytest

from agents import mps_daemon
from agents.mps import Mps
from agents.mps_daemon import supervise_daemon
from gpubus.inputs.nodes import GpuSpec, NodeSpec
from gpubus.local.process import Child
from gpubus.sim.mig_nvml import SimulatedMigNvml
from gpubus.sim.nvml import cards_of
from pipeline.errors import GpubusError
from tests.support import mps_control
from tests.support.mig_card import H100
from tests.support.servers import background, until


@pytest.fixture
def mps(tmp_path):
    return Mps(tmp_path / "mps", str(mps_control.install(tmp_path)), timeout_s=1)


def simulate(monkeypatch, *specs):
    nvml = SimulatedMigNvml(cards_of(NodeSpec(name="a", gpus=specs)))
    for name in (name for name in dir(nvml) if name.startswith("nvml")):
        monkeypatch.setattr(pynvml, name, getattr(nvml, name))
    return nvml


async def daemon(mps, other_than=None):
    """The process id of a daemon that answers."""

    async def probe():
        with contextlib.suppress(OSError, ValueError):
            pid = int((mps.pipes / "nvidia-cuda-mps-control.pid").read_text())
            return pid != other_than and await mps.trouble() is None and pid
        return None

    return await until(probe)


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "hangs"])
async def test_a_daemon_that_fails_is_replaced(mps, blow):
    async with background(supervise_daemon(mps, probe_s=0.2)):
        first = await daemon(mps)
        os.kill(first, blow)
        await daemon(mps, other_than=first)
        assert not psutil.pid_exists(first)


async def test_the_command_quits_its_daemon_and_tolerates_no_second_one(mps, tmp_path):
    flags = [f"--mps-dir={mps.folder}", f"--mps-control={mps.control}"]
    with Child("mps", [sys.executable, "-m", "gpubus", "mps", *flags], tmp_path) as child:
        await daemon(mps)
        with pytest.raises(GpubusError, match="already serves"):
            await supervise_daemon(mps)
        os.kill(child.pid, signal.SIGTERM)
        await child.finish()
    assert (mps.pipes / "quit").exists()
    assert "Cannot find MPS control daemon" in await mps.trouble()


@pytest.mark.parametrize(
    ("control", "cause"),
    [
        ("false", r"does not start \(it exited with status 1\)"),
        ("no-such-program", "--mps-control"),
    ],
)
async def test_a_daemon_that_cannot_start_ends_the_command(tmp_path, control, cause):
    with pytest.raises(GpubusError, match=cause):
        await supervise_daemon(Mps(tmp_path, control))


async def test_the_daemon_sees_no_mig_card_and_its_log_has_no_probes(tmp_path, monkeypatch, capfd):
    specs = [GpuSpec(model=H100, memory_mib=81559, mig=mig) for mig in (True, False)]
    nvml = simulate(monkeypatch, *specs)
    control, said = tmp_path / "control", []
    lines = 'echo "[Control 7] NEW UI"; echo "[Control 7] 100.0"; echo "sees $CUDA_VISIBLE_DEVICES"'
    control.write_text(f"#!/bin/sh\n{lines}\n")
    control.chmod(0o755)
    with pytest.raises(GpubusError, match="does not start"):
        await supervise_daemon(Mps(tmp_path, str(control)))
    await until(lambda: said.extend(capfd.readouterr().err.splitlines()) or len(said) >= 3)
    assert said == [f"sees {nvml.cards[1].uuid}"] * 3


MULTI_USER = {
    "the driver has it": ("-M, --multiuser-server", (7, 0), True, "-f --multiuser-server"),
    "under its older name": ("-multiuser-server", (9, 0), True, "-f -multiuser-server"),
    "an older driver": ("-d", (9, 0), True, "-f"),
    "a card before Volta": ("--multiuser-server", (6, 1), True, "-f"),
    "turned off": ("--multiuser-server", (9, 0), False, "-f"),
}


@pytest.mark.parametrize(("help_text", "level", "wanted", "options"), MULTI_USER.values(), ids=list(MULTI_USER))  # fmt: skip
async def test_all_users_are_served_where_that_can_be(tmp_path, monkeypatch, help_text, level, wanted, options):  # fmt: skip
    simulate(monkeypatch, GpuSpec(model="T4", memory_mib=16384)).cards[0].capability = level
    control, started = tmp_path / "control", tmp_path / "started"
    cases = f'-h) echo " {help_text}";; -f) echo "$@" > {started};;'
    control.write_text(f'#!/bin/sh\ncase "$1" in {cases} esac\n')
    control.chmod(0o755)
    with pytest.raises(GpubusError, match="does not start"):
        await supervise_daemon(Mps(tmp_path, str(control)), multi_user=wanted)
    assert started.read_text().strip() == options


async def test_with_selinux_containers_may_open_the_shared_folders(tmp_path, monkeypatch):
    labels = {}
    monkeypatch.setattr(mps_daemon, "_SELINUX", tmp_path)
    monkeypatch.setattr(os, "setxattr", lambda path, _, label: labels.update({path.name: label}))
    with pytest.raises(GpubusError, match="does not start"):
        await supervise_daemon(Mps(tmp_path, "false"))
    assert labels == dict.fromkeys(["pipe", "shm"], b"system_u:object_r:container_file_t:s0")


async def test_success_without_an_answer_is_no_sign_of_life(tmp_path):
    assert await Mps(tmp_path, "true").trouble() == "it gave no answer"


async def test_the_stand_in_outlives_a_caller_that_dies_before_it_asks(mps):
    async with background(supervise_daemon(mps, probe_s=0.2)):
        first = await daemon(mps)
        subprocess.run([mps.control], input=b"", env=mps.environment(), timeout=60, check=True)
        assert await daemon(mps) == first

"""`make test-gpu`: needs root and an idle card with 6 GiB, and changes none of its settings."""

import asyncio
import contextlib
import csv
import os
import subprocess
import sys
import tempfile
from pathlib import Path, PurePosixPath

import pynvml
import pytest

from agents.delivery.devices import DeviceNodes
from agents.delivery.host import Host
from agents.delivery.limits import LimitError, probe, set_limit
from agents.mps import PIPE_VARIABLE, Mps, uses_dev_shm
from agents.mps_daemon import supervise_daemon
from agents.processes import ProcFs
from pipeline.assignment import Share
from tests.support.nvml import nvml_reader
from tests.support.servers import background, until

CGROUPS = Path("/sys/fs/cgroup")
# With a /dev/shm, and process, IPC and network namespaces, of its own.
AS_IN_A_POD = ["unshare", "-minpf", "sh", "-c", 'mount -t tmpfs shm /dev/shm && exec "$@"', "-"]


@pytest.fixture
def reader():
    proc = ProcFs()
    proc.sees_host = True  # Only sizes are compared, so this also works in a container.
    return nvml_reader(pynvml, proc=proc)


@pytest.fixture
def card(reader):
    return reader.inventory(0, {}).cards[0]


@contextlib.asynccontextmanager
async def client(card, count, mib, *wrapper, **env):
    """Yields how many blocks the process got."""
    process = await asyncio.create_subprocess_exec(
        *wrapper,
        *(sys.executable, Path(__file__).with_name("cuda_client.py"), str(count), str(mib)),
        env=os.environ | {"CUDA_VISIBLE_DEVICES": card.uuid} | env,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    try:
        yield int(await asyncio.wait_for(process.stdout.readline(), 60))
    finally:
        await asyncio.wait_for(process.communicate(b"\n"), 60)


def test_the_inventory_agrees_with_nvidia_smi(reader):
    query = ["nvidia-smi", "--query-gpu=uuid,name,memory.total", "--format=csv,noheader,nounits"]
    lines = subprocess.check_output(query, text=True, timeout=60).splitlines()
    expected = [[*row, None] for row in csv.reader(lines, skipinitialspace=True)]
    cards = reader.inventory(0, {}).cards
    assert [[c.uuid, c.model, str(c.memory_mib), c.fault] for c in cards] == expected


async def test_a_processs_memory_is_measured_and_accounted_for(reader, card):
    def owned(usage):
        return sum(owner.memory_mib for owner in (*usage.pods, *usage.foreign))

    before = reader.usage()[0]
    async with client(card, 2, 1024) as taken:
        during = reader.usage()[0]
    grown = owned(during) - owned(before)
    assert (taken, 2048 <= grown < 3072) == (2, True)
    assert during.memory_used_mib - before.memory_used_mib == pytest.approx(grown, abs=48)


@contextlib.asynccontextmanager
async def mps_daemon():
    async def answers():
        return await mps.trouble() is None

    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        mps = Mps(Path(folder))
        async with background(supervise_daemon(mps)) as supervisor:
            await until(lambda: supervisor.done() or mps.pipes.exists())
            await until(answers)
            yield mps


def mps_variables(mps, share):
    return mps.client_variables([share]) | {PIPE_VARIABLE: str(mps.pipes)}


async def test_mps_stops_a_share_at_its_limit(reader, card):
    async with mps_daemon() as mps:
        limits = mps_variables(mps, Share(card.uuid, card.index, 3072, 50))
        async with client(card, 5, 1024, **limits) as taken:
            assert taken == 2  # The CUDA context counts toward the limit.
        if not uses_dev_shm(reader.inventory(0, {}).driver):
            async with client(card, 5, 1024, *AS_IN_A_POD, **limits) as taken:
                assert taken == 2
    async with client(card, 5, 1024, **limits) as taken:
        assert taken == 5  # With no daemon the variables do nothing.


async def test_mps_serves_two_users_at_once(card):
    async with mps_daemon() as mps:
        if not await mps.multi_user_option():
            pytest.skip("this driver's MPS has no multi-user mode")
        limits = mps_variables(mps, Share(card.uuid, card.index, 2048, 0))
        async with (
            client(card, 5, 1024, **limits) as first,
            client(card, 5, 1024, **limits, CLIENT_USER="65534") as second,
        ):
            assert (first, second) == (1, 1)


@contextlib.contextmanager
def limited_cgroup(card, mib, own_mib=None):
    """Yields a wrapper that runs a command as a container of a pod with that limit."""
    probe(pynvml, card.uuid, lambda: CGROUPS / "gpubus-probe")
    with contextlib.ExitStack() as stack:
        pod = Path(tempfile.mkdtemp(prefix="gpubus-test-", dir=CGROUPS))
        stack.callback(pod.rmdir)
        set_limit(pynvml, card.uuid, pod, mib)
        if nested := (pod / "dmem.max").exists():
            (pod / "cgroup.subtree_control").write_text("+dmem")
        (own := pod / "container").mkdir()
        stack.callback(own.rmdir)
        if nested and own_mib:  # As the toolkit's hook does, where the agent keeps it.
            set_limit(pynvml, card.uuid, own, own_mib)
        yield "sh", "-c", 'echo $$ > "$0" && exec "$@"', own / "cgroup.procs"


@pytest.mark.parametrize("own_mib", [None, 6144], ids=["no variable", "the pod's own variable"])
async def test_the_driver_stops_a_share_at_its_limit(reader, card, own_mib):
    """Only the version of the driver skips it, so a fault of the probe is a failure."""
    if int(reader.inventory(0, {}).driver.partition(".")[0]) < 615:
        with pytest.raises(LimitError):
            probe(pynvml, card.uuid, lambda: CGROUPS / "gpubus-probe")
        pytest.skip("the driver is older than 615")
    with limited_cgroup(card, 3584, own_mib) as inside:
        async with client(card, 5, 1024, *inside) as taken:
            assert taken == 2


def test_the_cards_device_nodes_are_found(card):
    nodes = DeviceNodes(pynvml, Host(Path("/")), PurePosixPath("/"))
    found = [*nodes.common(), *nodes.own({card.uuid: card.uuid})]
    assert [node for node in found if not Path(node).is_char_device()] == []

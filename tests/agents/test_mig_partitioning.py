"""The agent reads and partitions a card, through the simulated driver."""

import asyncio
import threading

import pynvml
import pytest

from agents.errors import HandoverError
from agents.mig import Partitioner
from gpubus.inputs.mig_tables import mig_table
from pipeline.events import Card
from tests.support.mig_card import MODELS, Bench, slot


@pytest.fixture(autouse=True)
def no_lingering(monkeypatch):
    monkeypatch.setattr("agents.mig.LINGER_S", 0)


class Rig(Bench):
    def __init__(self, *model):
        super().__init__(*model)
        self.partitioner = Partitioner(self.nvml)

    def report(self):
        return self.partitioner.described(Card(index=0, uuid=self.card.uuid, model="", mig=True))

    async def provide(self, *wanted, booked=()):
        shares = self.shares(*map(slot, wanted))
        devices = await self.partitioner.provide(shares, self.booked(*map(slot, booked)))
        return dict(zip(shares, devices, strict=True))

    def slots(self):
        return sorted(f"{where.profile}@{where.start}" for where in self.layout)

    def pause(self, function):
        """Makes the next call of it wait. Returns the events `entered` and `release`."""
        entered, release, real = threading.Event(), threading.Event(), getattr(self.nvml, function)

        def slow(*arguments):
            setattr(self.nvml, function, real)
            entered.set()
            release.wait(60)
            return real(*arguments)

        setattr(self.nvml, function, slow)
        return entered, release


@pytest.fixture
def rig():
    return Rig()


@pytest.mark.parametrize("model", MODELS)
def test_the_table_is_the_cards_own_and_is_read_once(model):
    rig = Rig(model)
    assert rig.report().mig_profiles == mig_table(model) != ()
    rig.card.errors["GpuInstanceProfileInfo"] = pynvml.NVML_ERROR_UNKNOWN
    assert rig.report().mig_profiles == mig_table(model)


async def test_instances_are_reported_with_their_devices_and_use(rig):
    busy, idle = (await rig.provide("1g.10gb@3", "1g.10gb@2")).values()
    rig.run_on(slot("1g.10gb@3"))
    rig.make(slot("2g.20gb@0"))
    rig.make(slot("3g.40gb@4"), [0, 1])
    rig.run_on(slot("3g.40gb@4"), pid=8)
    assert [(i.profile, i.start, i.uuid, i.in_use) for i in rig.report().mig_instances] == [
        ("2g.20gb", 0, None, False),
        ("1g.10gb", 2, idle, False),
        ("1g.10gb", 3, busy, True),
        ("3g.40gb", 4, None, True),
    ]


def test_a_card_that_cannot_be_read_offers_no_profile_until_it_can(rig, caplog):
    rig.report()
    rig.card.errors["ComputeRunningProcesses"] = pynvml.NVML_ERROR_NO_PERMISSION
    assert rig.report().mig_profiles == ()
    assert "run the agent privileged" in caplog.text
    rig.card.errors.clear()
    assert rig.report().mig_profiles


async def test_a_matching_instance_is_reused(rig):
    first = await rig.provide("3g.40gb@4")
    rig.card.errors["CreateGpuInstanceWithPlacement"] = pynvml.NVML_ERROR_UNKNOWN
    assert await rig.provide("3g.40gb@4", booked=["3g.40gb@4"]) == first


async def test_a_device_has_all_of_its_instance(rig):
    await rig.provide("1g.20gb@6", "4g.40gb@0")
    assert {device.parent.slot.profile: device.profile_id for device in rig.hardware.devices} == {
        "1g.20gb": pynvml.NVML_COMPUTE_INSTANCE_PROFILE_1_SLICE_REV1,
        "4g.40gb": pynvml.NVML_COMPUTE_INSTANCE_PROFILE_4_SLICE,
    }


@pytest.mark.parametrize("compute_profiles", [[], [0], [0, 1]])
async def test_a_bare_or_split_instance_is_made_whole(rig, compute_profiles):
    rig.make(slot("3g.40gb@0"), compute_profiles)
    [uuid] = (await rig.provide("3g.40gb@0")).values()
    assert [(device.uuid, len(device.engines)) for device in rig.hardware.devices] == [(uuid, 3)]


async def test_only_what_is_in_the_way_is_removed(rig):
    await rig.provide("1g.10gb@0", "2g.20gb@2", "1g.10gb+me@4", "1g.10gb@5")
    await rig.provide("3g.40gb@0")
    assert rig.slots() == ["1g.10gb+me@4", "1g.10gb@5", "3g.40gb@0"]
    await rig.provide("1g.10gb+me@6")
    assert rig.slots() == ["1g.10gb+me@6", "1g.10gb@5", "3g.40gb@0"]


@pytest.mark.parametrize(
    ("wanted", "cause"),
    [
        ("4g.40gb@0", "the booked 1g.10gb.me at slice 1 leaves no room for 4g.40gb at slice 0"),
        ("1g.10gb+me@6", "the booked 1g.10gb.me at slice 1 leaves no room"),
        ("3g.40gb@4", "a process with no booking runs on 1g.10gb at slice 5"),
        ("1g.10gb@5", "a process with no booking runs on 1g.10gb at slice 5"),
        ("3g.40gb@2", "the card has no 3g.40gb at slice 2"),
        ("1g.5gb@2", "the card has no 1g.5gb at slice 2"),
    ],
)
async def test_a_refusal_names_its_cause_and_removes_nothing(rig, wanted, cause):
    await rig.provide("1g.10gb@0", "1g.10gb+me@1", "1g.10gb@4", "1g.10gb@5")
    rig.run_on(slot("1g.10gb@5"))
    before = rig.layout
    with pytest.raises(HandoverError, match=cause):
        await rig.provide(wanted, booked=["1g.10gb+me@1"])
    assert rig.layout == before


async def test_a_process_that_outlasts_its_pod_by_a_moment_is_waited_for(monkeypatch):
    monkeypatch.setattr("agents.mig.LINGER_S", 60)
    rig = Rig()
    await rig.provide("7g.80gb@0")
    rig.run_on(slot("7g.80gb@0"))
    real = rig.nvml.nvmlDeviceGetComputeRunningProcesses

    def seen_once(card):
        listed = real(card)
        card.processes.clear()
        return listed

    rig.nvml.nvmlDeviceGetComputeRunningProcesses = seen_once
    await rig.provide("1g.10gb@0")
    assert rig.slots() == ["1g.10gb@0"]


@pytest.mark.parametrize(
    "call",
    ["CreateGpuInstanceWithPlacement", "ComputeInstanceProfileInfo", "CreateComputeInstance", "MigUUID"],
)  # fmt: skip
async def test_a_failure_is_reported_and_leaves_nothing_half_made(rig, call):
    rig.card.errors[call] = pynvml.NVML_ERROR_NO_PERMISSION
    with pytest.raises(HandoverError, match=r"cannot create 2g.20gb at slice 2 .*privileged"):
        await rig.provide("2g.20gb@2")
    assert rig.slots() == []


async def test_a_call_that_outlives_its_deadline_keeps_others_out_and_starts_nothing_more(
    monkeypatch,
):
    monkeypatch.setattr("agents.mig.TIMEOUT_S", 0.5)
    rig = Rig()
    rig.report()
    entered, release = rig.pause("nvmlGpuInstanceCreateComputeInstance")
    late = asyncio.create_task(rig.provide("1g.10gb@0", "1g.10gb@1"))
    assert await asyncio.to_thread(entered.wait, 60)
    for call in (late, rig.provide("3g.40gb@4")):
        with pytest.raises(HandoverError, match="NVML has not answered"):
            await call
    assert rig.report().mig_profiles
    assert rig.report().mig_instances == ()
    release.set()
    await rig.provide("1g.10gb@2")
    assert rig.slots() == ["1g.10gb@0", "1g.10gb@2"]


async def test_after_a_reboot_devices_return_under_their_names_in_whatever_order(rig):
    given = {}
    for wanted in ("3g.40gb@4", "1g.10gb@3", "2g.20gb@0"):
        given |= await rig.provide(wanted)
    assert await rig.partitioner.intact(given)
    rig.reboot()
    rig.make(slot("7g.80gb@0"), [4])
    assert not await rig.partitioner.intact(given)
    await rig.partitioner.restore(rig.shares(slot("2g.20gb@0")), given, {})
    assert {device.uuid for device in rig.hardware.devices} == set(given.values())


async def test_a_device_that_returns_under_another_name_is_refused_and_removed(rig):
    first, _, last = (await rig.provide("1g.10gb@0", "1g.10gb@1", "1g.10gb@2")).items()
    given = dict([first, last])
    rig.reboot()
    await rig.partitioner.restore([first[0]], given, {})
    with pytest.raises(HandoverError, match=f"only ever give the container {last[1]}; delete"):
        await rig.partitioner.restore([last[0]], given, {})
    assert rig.slots() == ["1g.10gb@0"]

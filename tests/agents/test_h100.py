"""The reader on the real `pynvml` structures, filled the way an H100's driver fills them."""

import ctypes
from types import SimpleNamespace

import pynvml
import pytest

from pipeline.events import Card, CardUsage, PodUsage
from pipeline.quantity import MIB
from tests.support.nvml import nvml_reader

UUID = "GPU-3b9d5f70-6a21-4c88-b1e4-92f0d7c6a5e3"
POD = "0f8e6c1a-52b7-4d0e-9a41-7c3d2b6e90ff"
NO_INSTANCE = 2**32 - 1


class H100:
    """Any query that is not listed is unsupported, as several are on a healthy card."""

    def __init__(self):
        self.processes, self.samples, self.xids = {}, [], []
        self._device = ctypes.c_int()
        self.answers = {
            "Init": lambda: None,
            "SystemGetDriverVersion": lambda: "580.95.05",
            "DeviceGetCount": lambda: 1,
            "DeviceGetHandleByIndex": lambda index: self.handle(),
            "DeviceGetUUID": lambda card: UUID,
            "DeviceGetName": lambda card: "NVIDIA H100 80GB HBM3",
            "DeviceGetPciInfo": lambda card: pynvml.nvmlPciInfo_t(busId="00000000:3B:00.0"),
            "DeviceGetMigMode": lambda card: [0, 0],
            "DeviceGetMemoryInfo": self.memory,
            "DeviceGetUtilizationRates": lambda card: pynvml.c_nvmlUtilization_t(gpu=97, memory=4),
            "DeviceGetTemperature": lambda card, sensor: 61,
            "DeviceGetPowerUsage": lambda card: 431_620,
            "DeviceGetTotalEccErrors": lambda card, kind, counter: {(1, 0): 0}[kind, counter],
            "DeviceGetRemappedRows": lambda card: (0, 0, 0, 0),
            "DeviceGetComputeRunningProcesses": self.running,
            "DeviceGetMPSComputeRunningProcesses": lambda card: [],
            "DeviceGetProcessUtilization": self.utilization,
            "EventSetCreate": object,
            "DeviceRegisterEvents": lambda card, kinds, events: None,
            "EventSetWait_v2": self.wait,
        }

    def __getattr__(self, name):
        assert hasattr(pynvml, name)
        return self.answers.get(name.removeprefix("nvml"), failing(pynvml.NVML_ERROR_NOT_SUPPORTED))

    def handle(self):
        return ctypes.cast(ctypes.pointer(self._device), pynvml.c_nvmlDevice_t)

    def memory(self, card, version=None):
        total, reserved = 81559 * MIB, 480 * MIB
        used = sum(mib + 7 for mib in self.processes.values()) * MIB
        if version is None:
            return pynvml.c_nvmlMemory_t(total=total, used=used + reserved)
        return pynvml.c_nvmlMemory_v2_t(total=total, reserved=reserved, used=used)

    def running(self, card):
        entries = (
            pynvml.c_nvmlProcessInfo_t(pid=pid, usedGpuMemory=mib * MIB, gpuInstanceId=NO_INSTANCE)
            for pid, mib in self.processes.items()
        )
        return list(map(pynvml.nvmlStructToFriendlyObject, entries))

    def utilization(self, card, since):
        fresh = [
            pynvml.c_nvmlProcessUtilizationSample_t(pid=pid, timeStamp=stamp, smUtil=percent)
            for pid, stamp, percent in self.samples
            if stamp > since
        ]
        return fresh or failing(pynvml.NVML_ERROR_NOT_FOUND)()

    def wait(self, events, timeout_ms):
        if not self.xids:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_TIMEOUT)
        return pynvml.c_nvmlEventData_t(device=self.handle(), eventData=self.xids.pop())


def failing(code):
    def call(*arguments, **options):
        raise pynvml.NVMLError(code)

    return call


@pytest.fixture
def h100():
    return H100()


@pytest.fixture
def reader(h100):
    proc = SimpleNamespace(sees_host=True, read=lambda pid, name: f"0::/kubepods/pod{POD}/c")
    return nvml_reader(h100, proc=proc)


def test_idle(reader):
    facts = {"memory_mib": 81559, "reserved_mib": 480, "bus_id": "00000000:3B:00.0"}
    card = Card(index=0, uuid=UUID, model="NVIDIA H100 80GB HBM3", **facts)
    assert reader.inventory(0, {}) == ("580.95.05", (card,))
    readings = {"utilization_percent": 97, "temperature_c": 61, "power_w": 432}
    assert reader.usage() == (CardUsage(uuid=UUID, memory_used_mib=0, pods=(), **readings),)


def test_busy_and_then_holding_memory_without_a_sample(h100, reader):
    h100.processes = {901: 3700, 900: 6800}
    h100.samples = [(900, 10, 40), (900, 11, 50), (901, 12, 30)]
    reader.inventory(0, {})
    (usage,) = reader.usage()
    assert usage.memory_used_mib == 10514
    assert usage.pods == (PodUsage(uid=POD, memory_mib=10500, processes=2, utilization_percent=75),)
    assert reader.usage()[0].pods[0].utilization_percent is None


def test_an_xid_is_traced_to_a_card_that_no_longer_tells_its_uuid(h100, reader):
    reader.inventory(0, {})
    h100.xids = [79]
    h100.answers["DeviceGetUUID"] = failing(pynvml.NVML_ERROR_GPU_IS_LOST)
    assert reader.inventory(1, {}).cards[0].fault == "Xid 79, not responding"


def test_with_mig_on_utilization_is_unknown_and_the_card_is_published(h100, reader):
    h100.answers["DeviceGetMigMode"] = lambda card: [1, 1]
    del h100.answers["DeviceGetUtilizationRates"]
    (card,) = reader.inventory(0, {}).cards
    assert (card.mig, card.fault, reader.usage()[0].utilization_percent) == (True, None, None)


def test_a_virtual_gpu_that_reports_only_memory_is_healthy(h100, reader):
    for query in (
        "Temperature",
        "PowerUsage",
        "UtilizationRates",
        "TotalEccErrors",
        "RemappedRows",
    ):
        del h100.answers[f"DeviceGet{query}"]
    assert reader.inventory(0, {}).cards[0].fault is None
    assert reader.usage() == (CardUsage(uuid=UUID, memory_used_mib=0, pods=()),)

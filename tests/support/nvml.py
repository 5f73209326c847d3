"""An `NvmlReader` with the parts that a test does not care about filled in."""

from agents.fault_file import MemoryStorage
from agents.health import Health
from agents.nvml import NvmlReader
from agents.processes import ProcFs


def no_sysfs(path):
    raise FileNotFoundError(path)


def nvml_reader(library, **given):
    usual = {"proc": ProcFs(), "health": Health(MemoryStorage()), "read_sysfs": no_sysfs}
    return NvmlReader(library, **usual | given)

"""The simulated driver keeps the real one's interface and rules."""

import inspect
import itertools

import pynvml
import pytest

from gpubus.inputs.mig_tables import mig_table
from gpubus.sim.mig_nvml import SimulatedMigNvml
from gpubus.sim.nvml import SimulatedNvml
from pipeline.mig import MigSlot, open_starts
from tests.support.mig_card import MODELS, Bench, slot


def test_its_functions_have_pynvmls_names_and_parameters():
    added = {n for n in dir(SimulatedMigNvml) if n.startswith("nvml")} - set(dir(SimulatedNvml))
    assert "nvmlDeviceCreateGpuInstanceWithPlacement" in added
    for name in added:
        ours = list(inspect.signature(getattr(SimulatedMigNvml, name)).parameters)[1:]
        assert ours == list(inspect.signature(getattr(pynvml, name)).parameters), name


def test_profile_indexes_answer_as_on_a_real_h100():
    bench, answers = Bench(), {}
    for index in range(18):
        try:
            info = bench.nvml.nvmlDeviceGetGpuInstanceProfileInfo(bench.card, index)
            answers[index] = (info.id, info.name)
        except pynvml.NVMLError as error:
            answers[index] = error.value
    assert answers == dict.fromkeys(range(17), pynvml.NVML_ERROR_NOT_SUPPORTED) | {
        0: (19, "MIG 1g.10gb"),
        1: (14, "MIG 2g.20gb"),
        2: (9, "MIG 3g.40gb"),
        3: (5, "MIG 4g.40gb"),
        4: (0, "MIG 7g.80gb"),
        7: (20, "MIG 1g.10gb+me"),
        9: (15, "MIG 1g.20gb"),
        17: pynvml.NVML_ERROR_INVALID_ARGUMENT,
    }


@pytest.mark.parametrize("model", MODELS)
def test_it_accepts_exactly_the_pairs_that_placement_calls_valid(model):
    table = mig_table(model)
    firsts = [MigSlot(profile.name, start) for profile in table for start in profile.starts]
    for first, profile, start in itertools.product(firsts, table, range(8)):
        bench, refusal = Bench(model), None
        bench.make(first)
        try:
            bench.make(MigSlot(profile.name, start))
        except pynvml.NVMLError as error:
            refusal = type(error)
        if start not in profile.starts:
            assert refusal is pynvml.NVMLError_InvalidArgument
        elif start not in open_starts(table, [first], profile):
            assert refusal is pynvml.NVMLError_InsufficientResources
        else:
            assert refusal is None


def test_an_instance_goes_only_after_its_process_and_its_compute_instance():
    bench = Bench()
    nvml, handle = bench.nvml, bench.make(slot("1g.10gb@2"), [0])
    compute = nvml.nvmlGpuInstanceGetComputeInstanceById(handle, 0)
    bench.run_on(slot("1g.10gb@2"))
    with pytest.raises(pynvml.NVMLError_InUse):
        nvml.nvmlComputeInstanceDestroy(compute)
    bench.card.processes.clear()
    with pytest.raises(pynvml.NVMLError_InUse):
        nvml.nvmlGpuInstanceDestroy(handle)
    nvml.nvmlComputeInstanceDestroy(compute)
    nvml.nvmlGpuInstanceDestroy(handle)
    with pytest.raises(pynvml.NVMLError_InvalidArgument):
        nvml.nvmlGpuInstanceGetInfo(handle)

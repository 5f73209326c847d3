"""Whatever pods, administrators and the driver do, no instance that matters is disturbed."""

import itertools
import threading

import pynvml
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from agents.errors import HandoverError
from agents.mig_card import MigCard
from gpubus.inputs.mig_tables import mig_table
from pipeline.mig import MigSlot, open_starts, profile_named
from tests.support.mig_card import MODELS, Bench

picks = st.integers(0, 99)
CALLS = ("CreateGpuInstanceWithPlacement", "CreateComputeInstance", "MigUUID", "GpuInstanceDestroy", "ComputeInstanceDestroy")  # fmt: skip
failures = st.just(frozenset()) | st.frozensets(st.sampled_from(CALLS), max_size=2)


def pick(items, number):
    return sorted(items)[number % len(items)]


class Machine(RuleBasedStateMachine):
    @initialize(model=st.sampled_from(MODELS))
    def start(self, model):
        self.bench, self.table = Bench(model), mig_table(model)
        self.slots = [MigSlot(p.name, start) for p in self.table for start in p.starts]
        self.given, self.busy, self.pids = {}, {}, itertools.count(1)
        self.restart_agent()

    @rule()
    def restart_agent(self):
        self.card = MigCard(self.bench.nvml, self.bench.card.uuid)

    def fits(self, slot, others):
        return slot.start in open_starts(
            self.table, others, profile_named(self.table, slot.profile)
        )

    def guarded(self, change, failing=()):
        """Returns None after a refusal. Instances compare by identity, so a remade one differs."""
        before = {
            slot: (instance, dict(instance.computes))
            for slot, instance in self.bench.layout.items()
            if slot in self.busy or slot in self.given
        }
        self.bench.card.errors = dict.fromkeys(failing, pynvml.NVML_ERROR_UNKNOWN)
        try:
            result = change(set(self.given), threading.Event())
        except HandoverError:
            result = None
        self.bench.card.errors = {}
        after = {slot: (one, one.computes) for slot, one in self.bench.layout.items()}
        assert {slot: after.get(slot) for slot in before} == before
        return result

    @rule(number=picks, existing=st.booleans(), failing=failures)
    def admit(self, number, existing, failing):
        before = set(self.bench.layout)
        slot = pick(before if existing and before else self.slots, number)
        if slot in self.given:
            return  # The booking check refuses it, and the card could not know.
        made = self.guarded(lambda *rest: self.card.provide([slot], *rest), failing)
        if not failing:
            assert bool(made) == self.fits(slot, {*self.given, *self.busy})
        if made:
            self.given |= made
        elif not failing & {"GpuInstanceDestroy", "ComputeInstanceDestroy"}:
            assert set(self.bench.layout) <= before
        for gone in before - set(self.bench.layout):
            assert not self.fits(slot, [gone])

    @precondition(lambda self: self.given)
    @rule(number=picks)
    def end_pod(self, number):
        del self.given[pick(self.given, number)]

    @rule(number=picks)
    def start_process(self, number):
        if usable := [slot for slot, one in self.bench.layout.items() if one.computes]:
            slot = pick(usable, number)
            self.bench.run_on(slot, self.busy.setdefault(slot, next(self.pids)))

    @precondition(lambda self: self.busy)
    @rule(number=picks)
    def end_process(self, number):
        del self.bench.card.processes[self.busy.pop(pick(self.busy, number))]

    @rule(number=picks, compute_profiles=st.sampled_from([[], [0]]))
    def partition_by_hand(self, number, compute_profiles):
        if self.fits(slot := pick(self.slots, number), self.bench.layout):
            self.bench.make(slot, compute_profiles)

    @precondition(lambda self: self.given)
    @rule(reboot=st.booleans())
    def restart_containers(self, reboot):
        if reboot:
            self.bench.reboot()
            self.busy.clear()
        failed = self.guarded(lambda *rest: self.card.restore(self.given, *rest))
        present = {device.parent.slot: device.uuid for device in self.bench.hardware.devices}
        assert failed.keys() == {s for s, uuid in self.given.items() if present.get(s) != uuid}
        for slot in failed:
            del self.given[slot]

    @invariant()
    def instances_never_overlap(self):
        for one, other in itertools.combinations(self.bench.layout.values(), 2):
            assert not one.slices & other.slices

    @invariant()
    def the_report_is_true(self):
        reported = {instance.slot: instance for instance in self.card.layout().instances}
        assert reported.keys() == self.bench.layout.keys()
        assert {slot for slot, instance in reported.items() if instance.in_use} == self.busy.keys()
        assert {slot: reported[slot].uuid for slot in self.given} == self.given


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=100, stateful_step_count=40)

"""Each check of the campaign can fail, and holds its peace otherwise."""

import pytest

from benchmarks.chaos.auditor import Auditor
from benchmarks.chaos.facts import Violation
from benchmarks.chaos.plain import plain_latency
from benchmarks.chaos.plan import LANES, plan
from benchmarks.chaos.settings import Settings
from benchmarks.chaos.timeline import Span, Timeline
from tests.chaos.pods import bound, edited, found, nodes, waiting


@pytest.fixture
def auditor():
    """With 600 of its 1000 MiB booked for `x`."""
    auditor = Auditor(nodes("a"))
    auditor.seen(bound("x", 600), 0)
    return auditor


def test_room_may_be_booked_again_once_it_is_free(auditor):
    auditor.seen(bound("y", 400), 1)
    auditor.dismissed.add("x")
    auditor.gone(bound("x", 600), 2)
    auditor.seen(edited(bound("y", 400), "status", phase="Succeeded"), 3)
    auditor.seen(bound("z", 1000), 4)
    assert (found(auditor), auditor.booked_mib) == ({}, 1000)


def test_a_double_booking_is_found_however_short(auditor):
    auditor.dismissed.add("x")
    auditor.seen(edited(bound("x", 600), "metadata", deletionTimestamp="now"), 1)
    auditor.seen(bound("y", 401), 1)
    auditor.gone(bound("x", 600), 1)
    assert found(auditor) == {Violation.OVER_BOOKED: ["y"]}


LOSSES = {
    "the annotation goes": ("metadata", {"annotations": {}}),
    "the annotation changes": ("metadata", bound("x", 599)["metadata"]),
    "someone else deletes the pod": ("metadata", {"deletionTimestamp": "now"}),
    "the node turns it away": ("status", {"phase": "Failed", "reason": "UnexpectedAdmissionError"}),
}


@pytest.mark.parametrize(("part", "fields"), LOSSES.values(), ids=list(LOSSES))
def test_a_lost_booking_is_found(auditor, part, fields):
    auditor.seen(edited(bound("x", 600), part, **fields), 1)
    assert found(auditor) == {Violation.BOOKING_LOST: ["x"]}


def test_a_pod_that_vanishes_or_is_bound_with_no_booking_is_found(auditor):
    auditor.gone(bound("x", 600), 1)
    auditor.seen(edited(waiting("y", 1), "spec", nodeName="a"), 1)
    assert found(auditor) == {Violation.BOOKING_LOST: ["x", "y"]}


def test_a_pod_that_fits_has_30_s_from_the_recovery(auditor):
    auditor.seen(waiting("fits", 400), 0)
    auditor.seen(waiting("too-big", 401), 0)
    auditor.tick(100, recovered_at=float("inf"))
    auditor.tick(130, recovered_at=100)
    assert found(auditor) == {}
    auditor.tick(131, recovered_at=100)
    assert found(auditor) == {Violation.LEFT_WAITING: ["fits"]}


def test_a_pod_has_30_s_from_when_room_last_appeared(auditor):
    auditor.seen(waiting("w", 400), 0)
    auditor.seen(bound("rival", 400), 20)
    auditor.seen(edited(bound("rival", 400), "status", phase="Succeeded"), 25)
    auditor.tick(55, recovered_at=0)
    assert found(auditor) == {}
    auditor.tick(56, recovered_at=0)
    assert found(auditor) == {Violation.LEFT_WAITING: ["w"]}


def test_only_the_api_servers_fault_excuses_the_delay_of_a_pod_without_a_gpu():
    timeline = Timeline()
    timeline.spans = [Span("servers", 10, 20), Span("api-server", 18, 30)]
    times = {"calm": (0, 0.1), "quick": (11, 13.2), "slow": (11, 13.4), "excused": (17, 31)}
    asked_at, bound_at = ({name: each[end] for name, each in times.items()} for end in (0, 1))
    assert plain_latency(asked_at, bound_at, timeline).delayed() == {"slow": "took 2.40 s"}


@pytest.mark.parametrize("faults", [0, len(LANES) + 1, 200])
def test_the_seed_decides_a_plan_that_has_every_kind(faults):
    first, again, other = (plan(Settings(seed=seed, faults=faults)) for seed in (1, 1, 2))
    kinds = [kind for lanes in first for lane in lanes for kind in lane]
    assert first == again != other
    assert set(kinds) == set(LANES)
    assert len(kinds) >= faults

"""The quick part of `make differential`: our model beside the real kube-scheduler."""

from contextlib import aclosing
from unittest import mock

from benchmarks.differential import NODES, PROBES, Tally, rounds
from benchmarks.differential_cases import generate
from benchmarks.rig import Rig
from consumers.placement.neighbours import Census
from consumers.state.volumes import Volumes
from pipeline.host import Host

PLANTED = [
    (Census, "attracted", lambda *_: True),
    (Census, "_least", lambda *_: 0),
    (Census, "_repelling", lambda *_: []),
    (Volumes, "rules", lambda *_: ()),
    (Host, "short_of", lambda need, cpu, memory: (need.cpu_milli > cpu, memory < 0)),
]


async def test_they_allow_the_same_nodes_and_a_planted_difference_shows(plane, api, tmp_path):
    tally, planted = Tally(), [Tally() for _ in PLANTED]
    cases = (generate(seed, NODES, PROBES) for seed in (1, 2))
    async with aclosing(rounds(Rig(tmp_path, plane, api), cases)) as played:
        async for each in played:
            each.compare(tally)
            for fault, own in zip(PLANTED, planted, strict=True):
                with mock.patch.object(*fault):
                    each.compare(own)
    assert (tally.differences, tally.unexercised) == ([], [])
    assert [bool(own.differences) for own in planted] == [True] * len(PLANTED)

"""What use over time and the books add to the view: in memory, and to the cost of a sample."""

import argparse
import sys
import time
import tracemalloc

import msgspec

from benchmarks import rig
from benchmarks.beacons import CARD_MIB, CARDS, card_uuid, node_name
from benchmarks.growth import booked_pod, places
from consumers.accounting.books import Books
from consumers.state.view import View
from pipeline.bus.base import Batch, Record
from pipeline.events import Card, CardUsage, GpuSnapshot, PodUsage, UsageSnapshot, encode
from pipeline.kube.objects import Node, Pod
from pipeline.topics import Topic

TARGET_MIB = 10
_SAMPLE_EVERY_S, _ROUNDS = 10, 4


def _fold(view: View, records: list[Record], now: float) -> float:
    """Returns the CPU seconds that it took."""
    before = time.process_time()
    view.fold(Batch(records, frozenset({0}), replayed=True), now=now, wall_ms=int(now * 1000))
    return time.process_time() - before


def _view(nodes: int) -> View:
    view, records = View(), []
    for number in range(nodes):
        name = node_name(number)
        view.node_seen(msgspec.convert(rig.node(number), Node))
        cards = tuple(
            Card(index=i, uuid=card_uuid(name, i), model="G2", memory_mib=CARD_MIB)
            for i in range(CARDS)
        )
        gpus = GpuSnapshot(node=name, boot_id="1", seq=1, mode="share", cards=cards)
        records.append(Record(Topic.GPUS, 0, name.encode(), encode(gpus), 0))
    _fold(view, records, 0)
    for name, place in places(nodes).items():
        manifest = booked_pod(name, *place) | {"status": {"startTime": "2026-01-01T00:00:00Z"}}
        manifest["metadata"]["uid"] = name
        view.pod_seen(msgspec.convert(manifest, Pod), now=0)
    return view


def _samples(view: View, seq: int) -> list[Record]:
    records = []
    for name in view.names():
        cards = tuple(
            CardUsage(
                uuid=card.uuid,
                memory_used_mib=0,
                utilization_percent=40,
                pods=tuple(
                    PodUsage(uid=charge.uid, memory_mib=4000 + seq, utilization_percent=20)
                    for charge in view.ledger.on(name)
                    if card.uuid in charge.loads
                ),
            )
            for card in view.cards(name)
        )
        value = encode(UsageSnapshot(node=name, boot_id="1", seq=seq, cards=cards))
        records.append(Record(Topic.USAGE, 0, name.encode(), value, seq * _SAMPLE_EVERY_S * 1000))
    return records


def run(nodes: int) -> bool:
    view, seconds = _view(nodes), {True: float("inf"), False: float("inf")}
    for seq in range(1, 2 * _ROUNDS + 1):
        list(view.nodes())  # As placement does, which makes the fold compare each node anew.
        view.use.replaying = off = seq % 2 == 1
        cost = _fold(view, _samples(view, seq), seq * _SAMPLE_EVERY_S)
        seconds[off] = min(seconds[off], cost)
    view.use.rewind()
    view.use.replaying = False
    tracemalloc.start()
    Books(view)
    for uid in view.pods:
        view.ledger.listeners["accounts"](None, view.ledger.get(uid))
    for sample, at_ms, _ in view.agents.samples:
        view.use.heard(sample, at_ms / 1000, now=view.now)
    mib = tracemalloc.get_traced_memory()[1] / 2**20
    without, added = (
        each / _SAMPLE_EVERY_S for each in (seconds[True], seconds[False] - seconds[True])
    )
    print(f"{nodes} nodes, {len(view.pods)} pods: {mib:.1f} MiB more at the peak")
    print(f"Folding the samples takes {without:.1%} of a core, and use over time {added:.1%} more")
    print(f"The target of {TARGET_MIB} MiB is {'met' if mib <= TARGET_MIB else 'MISSED'}.")
    return mib <= TARGET_MIB


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=5000)
    sys.exit(not run(**vars(parser.parse_args())))

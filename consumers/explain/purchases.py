"""Whether the nodes that an autoscaler adds to a pool are of any use to the pods that ask."""

import zlib
from collections.abc import Collection, Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from consumers.explain.scale_up import Pool
from consumers.state.growth import created_at, is_new
from consumers.state.pods import GpuPod
from consumers.state.view import View
from pipeline.events import encode
from pipeline.host import as_quantity

_MOST_IN_VAIN = 3
_MOST_NOTED = 200


class Purchases(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Of one pool, since one of its new nodes last took a pod. Stored: see docs/formats.md."""

    shape: int
    """A checksum of the pool's entry, so that an edit of that makes a fresh start."""
    pod: str
    """The UID of the first pod for which a node was asked."""
    since: int
    """In seconds since 1970."""
    nodes: dict[str, str] = {}
    """The names of those that have joined, by UID. Some may have gone again."""
    given_up: str = ""
    """Why no more are asked for."""


def shape_of(pool: Pool) -> int:
    cards = [(card.model, card.memory_mib) for card in pool.template.gpus.cards]
    return zlib.crc32(encode((pool.labels, pool.taints, pool.template.kube.host, cards)))


def tenants(view: View, node: str) -> list[GpuPod]:
    """Its bound GPU pods, less those that a DaemonSet puts on every node."""
    pods = (view.pods.get(charge.uid) for charge in view.ledger.on(node))
    return [pod for pod in pods if pod and pod.node and not pod.daemon]


def _exists(view: View, uid: str, name: str) -> bool:
    return (kube := view.kube_node(name)) is not None and kube.uid == uid


def updated(view: View, past: Purchases, nodes: Collection[str], now: float) -> Purchases | None:
    """`nodes` have the pool's labels. None if nothing is left to hold against the pool."""
    kubes = {name: kube for name in nodes if (kube := view.kube_node(name))}
    joined = {kube.uid: name for name, kube in kubes.items() if created_at(kube) >= past.since}
    waits = past.pod in view.unbound
    if any(tenants(view, name) for name in joined.values()):
        since = int(max(view.wall_s(now), *(created_at(kubes[n]) for n in joined.values()))) + 1
        return Purchases(shape=past.shape, pod=past.pod, since=since) if waits else None
    # A node that goes because its pod was withdrawn says nothing of the pool.
    noted = list((past.nodes | joined if waits else joined).items())[:_MOST_NOTED]
    return replace(past, nodes=dict(noted)) if waits or noted else None


def failure(
    view: View, pool: Pool, past: Purchases, planned: Collection[str], started: Collection[str]
) -> str:
    """Why to give up a pool of which yet more nodes are needed, or nothing.

    The plan has pods on the nodes `planned`, and it had the real cards of those `started`.
    """
    vain, wall_s = list[str](), view.wall_s(view.now)
    for uid, name in past.nodes.items():
        if not _exists(view, uid, name):
            vain.append(name)
        elif name in planned:
            continue
        elif name in started and (lack := next(_lacks(view, pool, name), None)):
            return f"its new node {name} has {lack}"
        elif name in started or not is_new(view.kube_node(name), wall_s):
            vain.append(name)
    # A large gang may well get a few bad nodes among many.
    if len(vain) >= max(_MOST_IN_VAIN, len(past.nodes) - len(vain)):
        return f"{len(vain)} new nodes, such as {vain[-1]}, took no GPU pod"
    return ""


def _lacks(view: View, pool: Pool, name: str) -> Iterator[str]:
    cards, declared = view.cards(name), pool.template.gpus.cards
    if len(cards) < len(declared):
        yield f"{len(cards)} GPU(s), not {len(declared)}"
    has, should = (max((c.memory_mib or 0 for c in each), default=0) for each in (cards, declared))
    if has < should:
        yield f"{has} MiB on a GPU, not {should}"
    host, stated = view.node(name).host_total, pool.template.kube.host
    amounts: Mapping[str, tuple[float, float]] = {
        "cpu": (host.cpu_milli, stated.cpu_milli),
        "memory": (host.memory_mib, stated.memory_mib),
    }
    for kind, (real, said) in amounts.items():
        if real < said:
            yield f"{as_quantity(kind, int(real))} of {kind}, not {as_quantity(kind, int(said))}"

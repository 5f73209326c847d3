"""The tables of `gpubus top node`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from consumers.api.items import GpuItem, NodeItem, PodGpu, PodItem
from gpubus.render.format import figure, ranges, short_model, total, utc_time
from gpubus.render.grid import Grid, Page
from pipeline.links import link_name
from pipeline.mig import describe_layout

MAX_CARDS_LISTED = 64
MAX_REMARKS = 20
_FIGURES = ("BOOKED MiB", "USED MiB", "CORES", "LOAD", "IN USE")

_Tenants = dict[tuple[str | None, str], dict[str, PodGpu]]
"""By node and card UUID, and then by pod."""


def draw_nodes(page: Page, nodes: Sequence[NodeItem], waiting: Sequence[PodItem]) -> None:
    """A line a node, and in a small cluster each card with its pods."""
    small = sum(len(node.gpus) for node in nodes) <= MAX_CARDS_LISTED
    page.table(_summary(nodes))
    if small:
        page.table(_cards(nodes))
        page.table(_layouts(nodes))
    notes = [note for node in nodes for note in notes_of(node)]
    for note in notes if small else notes[:MAX_REMARKS]:
        page.say(note, "red", indent=2)
    if not small and len(notes) > MAX_REMARKS:
        page.say(f"... and {len(notes) - MAX_REMARKS} more, which -d shows.", "red")
    page.say(_totals(nodes))
    if not small:
        page.say("For cards and their pods, name a node or add -d.")
    _draw_waiting(page, waiting)


def draw_details(page: Page, nodes: Sequence[NodeItem], pods: Sequence[PodItem]) -> None:
    """Each card, and under it each pod, with booked beside measured."""
    tenants: _Tenants = defaultdict(dict)
    for pod in pods:
        for part in pod.gpus:
            tenants[pod.node, part.uuid][f"{pod.namespace}/{pod.name}"] = part
    for node in nodes:
        page.say(f"{node.name}: {node_status(node)}, {node.mode} mode", "bold")
        page.table(_details(node, tenants), spaced=False)
        if len(node.gpus) > 1 and any(gpu.links for gpu in node.gpus):
            page.table(_links(node), spaced=False)
        for gpu in (gpu for gpu in node.gpus if gpu.mig):
            booked, present = _shapes(gpu)
            page.say(f"GPU {gpu.index} MIG booked: {booked}; on the card: {present}", indent=2)
        if node.protection:
            cause = f", as {node.protection_note}" if node.protection_note else ""
            page.say(f"Protection: {node.protection}{cause}", indent=2)
        for note in notes_of(node):
            page.say(note, "red", indent=2)
        page.gap()
    page.say(_totals(nodes))
    _draw_waiting(page, [pod for pod in pods if pod.state == "waiting"])


def _draw_waiting(page: Page, waiting: Sequence[PodItem]) -> None:
    grid = Grid("WAITING POD", "REASON")
    for pod in waiting[:MAX_REMARKS]:
        grid.add(f"{pod.namespace}/{pod.name}", pod.reason or counted(pod.refusals))
    page.table(grid)
    if len(waiting) > MAX_REMARKS:
        page.say(f"{len(waiting) - MAX_REMARKS} more wait; `gpubus top pod -A` lists them.")


def counted(reasons: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {text}" for text, count in sorted(reasons.items()))


def node_status(node: NodeItem) -> str:
    if node.refusal:
        return "closed" if node.alive else "silent"
    if node.unschedulable or (node.gpus and all(gpu.cordon is not None for gpu in node.gpus)):
        return "cordoned"
    out = sum(map(_is_out, node.gpus))
    return f"{out} GPU out" if out else "ready"


def _is_out(gpu: GpuItem) -> bool:
    return not gpu.healthy or gpu.cordon is not None


def _model(gpu: GpuItem) -> str:
    return short_model(gpu.model) + " (MIG)" * gpu.mig


def _summary(nodes: Sequence[NodeItem]) -> Grid:
    headers = ("NODE", "STATUS", "MODEL", "IN USE", "BOOKED MiB", "USED MiB", "PROTECTION")
    grid = Grid(*headers, wide=("MODE", "PODS"), right=(*_FIGURES, "PODS"))
    for node in nodes:
        gpus, status = node.gpus, node_status(node)
        grid.add(
            node.name,
            status,
            list(dict.fromkeys(map(_model, gpus))) or "-",
            f"{sum(bool(gpu.pods) for gpu in gpus)}/{len(gpus)}",
            f"{sum(gpu.booked_mib for gpu in gpus)}/{sum(gpu.usable_mib for gpu in gpus)}",
            figure(total(gpu.measured_mib for gpu in gpus)),
            node.protection or "-",
            node.mode,
            str(len({pod for gpu in gpus for pod in gpu.pods})),
            style="" if status == "ready" else "red",
        )
    return grid


def _cards(nodes: Sequence[NodeItem]) -> Grid:
    grid = Grid("NODE", "GPU", "MODEL", "BOOKED MiB", "CORES", "PODS", right=_FIGURES)
    for node in nodes:
        for position, gpu in enumerate(node.gpus):
            grid.add(
                "" if position else node.name,
                str(gpu.index),
                _model(gpu),
                f"{gpu.booked_mib}/{gpu.usable_mib}",
                f"{gpu.booked_cores}%",
                gpu.pods or "-",
                style="red" if node.refusal or node.unschedulable or _is_out(gpu) else "",
            )
    return grid


def _details(node: NodeItem, tenants: _Tenants) -> Grid:
    grid = Grid(
        "GPU", "MODEL, PODS", "HEALTH", "BOOKED MiB", "USED MiB", "CORES", "LOAD", right=_FIGURES
    )
    for gpu in node.gpus:
        health = "failed" if not gpu.healthy else "ok" if gpu.cordon is None else "cordoned"
        grid.add(
            str(gpu.index),
            _model(gpu),
            health if node.alive else figure(None),
            f"{gpu.booked_mib}/{gpu.usable_mib}",
            figure(gpu.measured_mib),
            f"{gpu.booked_cores}%",
            figure(gpu.utilization_percent, "%"),
            style="red" if _is_out(gpu) else "",
        )
        own = tenants[node.name, gpu.uuid]
        for pod in sorted({*gpu.pods, *own}):
            figures = _pod_figures(own[pod]) if pod in own else [figure(None)] * 4
            grid.add("", pod, "", *figures, style="dim")
    return grid


def _links(node: NodeItem) -> Grid:
    grid = Grid("GPU", "NUMA", "LINKS")
    for gpu in node.gpus:
        peers: dict[str | None, list[int]] = defaultdict(list)
        for other in node.gpus:
            if other is not gpu:
                name = link_name((gpu.index, gpu.links), (other.index, other.links))
                peers[name].append(other.index)
        names = sorted(filter(None, peers), key=lambda name: not name.startswith("NV"))
        links = "; ".join(f"{name} to {ranges(peers[name])}" for name in names)
        grid.add(
            str(gpu.index), figure(gpu.links.numa if gpu.links else None), links or figure(None)
        )
    return grid


def _pod_figures(gpu: PodGpu) -> list[str]:
    load = figure(gpu.utilization_percent, "%")
    return [str(gpu.booked_mib), figure(gpu.used_mib), f"{gpu.booked_cores}%", load]


def _shapes(gpu: GpuItem) -> tuple[str, str]:
    present = (instance.slot for instance in gpu.mig_observed)
    return describe_layout(gpu.mig_desired), describe_layout(present)


def _layouts(nodes: Sequence[NodeItem]) -> Grid:
    grid = Grid("NODE", "GPU", "MIG BOOKED", "MIG ON THE CARD")
    for node in nodes:
        for gpu in node.gpus:
            if gpu.mig:
                grid.add(node.name, str(gpu.index), *_shapes(gpu))
    return grid


def notes_of(node: NodeItem) -> Iterator[str]:
    if node.refusal:
        yield f"{node.name} takes no GPU pods: {node.refusal}"
    if node.unschedulable:
        yield f"{node.name} is cordoned, until: kubectl uncordon {node.name}"
    yield from planned_drains(node.name, node.gpus)
    for gpu in node.gpus:
        yield from (f"{node.name} GPU {gpu.index}{text}" for text in card_notes(gpu))


def planned_drains(node: str, gpus: Sequence[GpuItem]) -> Iterator[str]:
    """A sentence for each, without its full stop."""
    for plan in dict.fromkeys(gpu.planned_drain for gpu in gpus if gpu.planned_drain):
        cards = ranges(gpu.index for gpu in gpus if gpu.planned_drain == plan)
        text = f"{node} GPU {cards} will be drained at {utc_time(plan.at)}"
        yield f"{text}: {plan.reason}" if plan.reason else text


def card_notes(gpu: GpuItem) -> Iterator[str]:
    if gpu.fault:
        yield f" takes no pods: {gpu.fault}"
    if gpu.cordon is not None:
        yield f" is cordoned: {gpu.cordon}" if gpu.cordon else " is cordoned"
    for drift in gpu.drift:
        use = f"{drift.pod} uses {drift.measured_mib} MiB"
        if drift.pod is None:
            yield f": {drift.measured_mib} MiB of unbooked use"
        elif drift.booked_mib:
            yield f": {use} but booked {drift.booked_mib}"
        else:
            yield f": {use} with no booking on this card"


def _totals(nodes: Sequence[NodeItem]) -> str:
    if not nodes:
        return "No GPU agent has reported yet."
    gpus = [gpu for node in nodes for gpu in node.gpus]
    booked, usable = sum(gpu.booked_mib for gpu in gpus), sum(gpu.usable_mib for gpu in gpus)
    pods = len({pod for gpu in gpus for pod in gpu.pods})
    part = f" ({booked / usable:.0%})" if usable else ""
    text = f"Pods: {pods}. GPUs: {len(gpus)}. Booked: {booked} of {usable} MiB{part}."
    closed = (node for node in nodes if node.refusal or node.unschedulable)
    out = {gpu.uuid for node in closed for gpu in node.gpus} | {g.uuid for g in gpus if _is_out(g)}
    if measured := [gpu.measured_mib for gpu in gpus if gpu.measured_mib is not None]:
        some = f" on the {len(measured)} measured" if len(measured) < len(gpus) else ""
        text += f" Used: {sum(measured)} MiB{some}."
    return text + (f" {len(out)} GPU(s) take no new pods." if out else "")

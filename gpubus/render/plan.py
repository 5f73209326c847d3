"""The tables of `gpubus plan`."""

from collections.abc import Iterable

from consumers.explain.plans import Plan
from gpubus.render.grid import Grid, Page
from gpubus.render.nodes import counted
from pipeline.assignment import Share
from pipeline.host import as_quantity
from pipeline.manifests import HAMI_MEMORY
from pipeline.mig import describe_layout

_NAMED = 20


def draw_plan(page: Page, plan: Plan) -> None:
    placed, left = Grid("POD", "NODE", "GPUS"), Grid("NO ROOM FOR", "LACKING", "REASON")
    for pod in (each for each in plan.pods if not each.refused):
        if pod.node:
            route = f"{pod.moved_from} -> {pod.node}" if pod.moved_from else pod.node
            shares = [_share(share) for each in pod.containers.values() for share in each]
            cards = ", ".join(dict.fromkeys(shares)) or f"{pod.whole_cards} of the kubelet's choice"
            placed.add(pod.pod, route, cards)
        else:
            lacking = [_amount(*entry) for entry in pod.lacking.items()]
            reason = counted(pod.reasons) or "there is no GPU node"
            left.add(pod.pod, lacking, reason)
    layouts = Grid("NODE", "GPU", "MIG LAYOUT NOW", "WOULD BECOME")
    for change in plan.layouts:
        shapes = map(describe_layout, (change.before, change.after))
        layouts.add(change.node, str(change.index), *shapes)
    remarks = (
        _grouped("NOT CREATED", [(pod.pod, pod.refused) for pod in plan.pods if pod.refused]),
        _grouped("WARNING FOR", [(pod.pod, text) for pod in plan.pods for text in pod.warnings]),
        _grouped("LEFT OUT", [(each.pod, each.reason) for each in plan.left_out]),
    )
    for table in (placed, layouts, left, *remarks):
        page.table(table)
    total = f"{len(placed.rows)} of {len(plan.pods)} GPU pod(s) would be placed."
    page.say(f"{total if plan.pods else 'There is no GPU pod to place.'} Nothing was changed.")


def _grouped(title: str, remarks: Iterable[tuple[str, str]]) -> Grid:
    """Replicas get the same remark, and it is written once."""
    names: dict[str, list[str]] = {}
    for name, text in remarks:
        names.setdefault(text, []).append(name)
    grid = Grid(title, "REASON")
    for text, own in names.items():
        more = len(own) - _NAMED
        grid.add([*own[:_NAMED], f"and {more} more"] if more > 0 else own, text)
    return grid


def _share(share: Share) -> str:
    size = describe_layout([share.mig]) if share.mig else f"{share.memory_mib} MiB"
    return f"{share.index}: {size}"


def _amount(resource: str, amount: int) -> str:
    written = f"{amount}Mi" if resource == HAMI_MEMORY else as_quantity(resource, amount)
    return f"{resource.removeprefix('nvidia.com/')}: {written}"

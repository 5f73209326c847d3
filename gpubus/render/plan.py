"""The tables of `gpubus plan`."""

from rich.text import Text

from consumers.explain.planner import Plan
from gpubus.render.nodes import counted, plain, table_of, text_console
from pipeline.assignment import Share
from pipeline.manifests import HAMI_MEMORY
from pipeline.mig import describe_layout


def print_plan(plan: Plan) -> None:
    console = text_console()
    placed, left = table_of("POD", "NODE", "GPUS"), table_of("NO ROOM FOR", "LACKING", "REASON")
    for pod in plan.pods:
        if pod.node:
            route = f"{pod.moved_from} -> {pod.node}" if pod.moved_from else pod.node
            shares = [_share(share) for each in pod.containers.values() for share in each]
            cards = ", ".join(dict.fromkeys(shares)) or f"{pod.whole_cards} of the kubelet's choice"
            placed.add_row(plain(pod.pod), plain(route), plain(cards))
        else:
            lacking = (plain(_amount(*entry)) for entry in pod.lacking.items())
            reason = counted(pod.reasons) or "there is no GPU node"
            left.add_row(plain(pod.pod), Text("\n").join(lacking), plain(reason))
    layouts = table_of("NODE", "GPU", "MIG LAYOUT NOW", "WOULD BECOME")
    for change in plan.layouts:
        shapes = (plain(describe_layout(slots)) for slots in (change.before, change.after))
        layouts.add_row(plain(change.node), str(change.index), *shapes)
    for table in (placed, layouts, left):
        if table.row_count:
            console.print(table)
            console.print()
    total = f"{placed.row_count} of {len(plan.pods)} GPU pod(s) would be placed."
    console.print(total if plan.pods else "There is no GPU pod to place.", "Nothing was changed.")


def _share(share: Share) -> str:
    size = describe_layout([share.mig]) if share.mig else f"{share.memory_mib} MiB"
    return f"{share.index}: {size}"


def _amount(resource: str, amount: int) -> str:
    unit = {"cpu": "m", "memory": "Mi", HAMI_MEMORY: "Mi"}.get(resource, "")
    return f"{resource.removeprefix('nvidia.com/')}: {amount}{unit}"

"""Each team's quota, beside what it books and uses."""

from deploy.dashboards.board import BAD_ABOVE_ZERO, MIB, Board, Column
from deploy.dashboards.queries import once

_TEAM, _BY = "{{quota}}", "quota, kind"


def _memory(figure: str) -> str:
    return once(f"quota_{figure}", _BY, 'unit="memory_mib"')


def _pods(state: str) -> str:
    return once("quota_pods", _BY, f'state="{state}"')


def _of_namespaces(metric: str) -> str:
    members, figure = (
        once("quota_namespace", f"{_BY}, pod_namespace"),
        once(metric, "pod_namespace"),
    )
    return f"sum by ({_BY}) ({members} * on (pod_namespace) group_left () {figure})"


def board() -> Board:
    page = Board("teams", "Teams", "Each quota's guarantee, beside what is booked and used.")
    measured = _of_namespaces("namespace_measured_mib")
    page.number("Quotas", "Those about GPUs.", f"count({_pods('waiting')})")
    page.number("Guaranteed", "GPU memory, of all teams.", f"sum({_memory('min')})", MIB)
    page.number("Borrowed", "Booked beyond a guarantee.", f"sum({_memory('borrowed')})", MIB)
    page.number("Waiting", "Pods that have a quota.", f"sum({_pods('waiting')})")
    page.number("Stopped", "Pods that a quota stops.", f"sum({_pods('stopped')})")
    page.number(
        "Blocked",
        "Pods that a disruption budget keeps from their guarantee.",
        f"sum({_pods('blocked')})",
        colors=BAD_ABOVE_ZERO,
    )
    columns = [
        Column("Guarantee", _memory("min"), MIB),
        Column("Maximum", _memory("max"), MIB),
        Column("Booked", _of_namespaces("namespace_booked_mib"), MIB),
        Column("In use", measured, MIB),
        Column("Borrowed", _memory("borrowed"), MIB),
        Column("Waiting pods", _pods("waiting"), "none"),
    ]
    page.table("GPU memory", "A line for each quota.", ["quota", "kind"], columns, span=24)
    for column in (columns[2], columns[3], columns[5]):
        page.graph(column.title, "By quota.", {_TEAM: column.query}, column.unit, span=8)
    by_unit = {name: once(f"quota_{name}", f"{_BY}, unit") for name in ("used", "min", "max")}
    for title, name in (("Of the guarantee", "min"), ("Of the maximum", "max")):
        part = {_TEAM + " {{unit}}": f"{by_unit['used']} / ({by_unit[name]} > 0)"}
        page.graph(title, "What is booked, in each unit that is limited.", part, "percentunit")
    return page

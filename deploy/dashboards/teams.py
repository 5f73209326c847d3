"""Each team's budget in cards, and each quota's in its own units, beside what is used."""

from deploy.dashboards.board import BAD_ABOVE_ZERO, MIB, Board, Column
from deploy.dashboards.queries import once

_TEAM, _BY = "{{quota}}", "quota, kind"
_BY_TEAM = "team, kind, parent"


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


def _cards(figure: str, *matchers: str) -> str:
    return once(f"team_{figure}_gpus", _BY_TEAM, 'model="*"', *matchers)


def _add_teams(page: Board) -> None:
    root, waiting = 'parent=""', once("team_waiting_pods", _BY_TEAM)
    page.number("Teams", "With the namespaces that are in none.", f"count({waiting})")
    for title, figure, text in (
        ("Cards guaranteed", "guaranteed", "To all Teams and Queues."),
        ("Cards used", "used", "Booked or promised."),
        ("Cards borrowed", "borrowed", "By the roots, beyond their guarantees."),
    ):
        page.number(title, text, f"sum({_cards(figure, root)})")
    page.number(
        "Pods waiting", "Of all teams.", f"sum({once('team_waiting_pods', _BY_TEAM, root)})"
    )
    mistakes = f"sum({once('team_problems', _BY_TEAM)})"
    page.number("Mistakes", "`gpubus quota` names them.", mistakes, colors=BAD_ABOVE_ZERO)
    figures = ("guaranteed", "limit", "used", "share", "borrowed")
    by_model = f"{_BY_TEAM}, model"
    page.table(
        "Cards",
        "A team includes its children, and the model * is all of its cards together.",
        ["parent", "team", "kind", "model"],
        [Column(name.capitalize(), once(f"team_{name}_gpus", by_model)) for name in figures],
        span=24,
    )
    for title, text, query in (
        ("Cards by team", "A team includes its children.", _cards("used")),
        ("Share", "In cards. It is never more than a team asks for.", _cards("share")),
        ("Recent use", "In cards. The lowest goes next.", once("team_recent_gpus", _BY_TEAM)),
        ("Waiting by team", "In pods.", waiting),
    ):
        page.graph(title, text, {"{{team}}": query})


def board() -> Board:
    page = Board("teams", "Teams", "Each team's guarantee, beside what is booked and used.")
    _add_teams(page)
    page.row("Elastic quotas and ResourceQuotas")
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

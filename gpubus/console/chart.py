"""A month's GPU-hours by day, as stacked bars."""

import calendar
from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import date
from typing import NamedTuple
from xml.etree.ElementTree import Element

import pygal
from markupsafe import Markup

from consumers.accounting.report import Item
from gpubus.console.palette import COLOURS, Badge, Palette
from gpubus.render.format import printable

_REST = Badge("all others", "x", "··")
_LABELLED = 0.04
"""A bar that is this part of the highest has room for its mark."""


class Chart(NamedTuple):
    svg: Markup
    legend: list[Badge]


def daily_chart(items: Sequence[Item], by: str, month: date, palette: Palette) -> Chart:
    series = _series(items, by, palette)
    last = calendar.monthrange(month.year, month.month)[1]
    days = [f"{month:%Y-%m}-{day:02}" for day in range(1, last + 1)]
    highest = max(sum(hours[day] for hours in series.values()) for day in days)
    chart = pygal.StackedBar(
        width=1200,
        height=340,
        margin=8,
        css=[],
        js=[],
        show_legend=False,
        x_labels=[day[-2:].lstrip("0") for day in days],
        y_title="GPU-hours",
        max_scale=6,
        truncate_label=-1,
        value_formatter=lambda hours: f"{hours:,g}",
        print_values=True,
        disable_xml_declaration=True,
    )
    for badge, hours in series.items():
        chart.add("", [_bar(badge, day, hours[day], highest) for day in days])
    chart.add_xml_filter(lambda root: _styled_by_us(root, list(series)))
    return Chart(Markup(chart.render()), list(series))


def _series(items: Sequence[Item], by: str, palette: Palette) -> dict[Badge, Counter[str]]:
    """The largest by name, and the rest as one. A team's row has its children's hours already."""
    hours: dict[str, Counter[str]] = defaultdict(Counter)
    for item in items:
        if not item.get("parent"):
            hours[str(item[by] or "unknown")].update({str(item["day"]): item["gpu_hours"]})
    names = sorted(hours, key=lambda name: -hours[name].total())
    series = {palette.badge(name): hours[name] for name in sorted(names[:COLOURS])}
    if rest := names[COLOURS:]:
        series[_REST] = sum(map(hours.__getitem__, rest), Counter())
    return series


def _bar(badge: Badge, day: str, hours: float, highest: float) -> dict[str, object]:
    mark = badge.mark if hours > _LABELLED * highest else ""
    label = printable(f"{badge.name}, {day}: {hours:,.1f} GPU-hours")
    return {"value": hours, "label": label, "formatter": lambda _: mark}


def _styled_by_us(root: Element, badges: Sequence[Badge]) -> Element:
    """The pages allow no inline style or script, and an id that changes would be news."""
    root.attrib.pop("id")
    for parent in list(root.iter()):
        for each in list(parent):
            if each.get("class") == "label":
                each.tag = "title"  # Which the browser shows under the pointer.
            elif each.tag in ("defs", "title", "desc") or "style" in each.attrib:
                parent.remove(each)
    for group in root.iter("g"):
        if (classes := group.get("class", "").split())[:1] == ["series"]:
            badge = badges[int(classes[1].removeprefix("serie-"))]
            group.set("class", f"series c{badge.colour}")
    return root

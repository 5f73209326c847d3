"""A dashboard, with the three kinds of panel that ours are made of."""

from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import NamedTuple

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as kinds
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

MIB = "mbytes"
"""Grafana's name for mebibytes."""
BAD_ABOVE_ZERO = ((None, "green"), (1, "red"))
BAD_AT_ZERO = ((None, "red"), (1, "green"))

_Panel = stat.Panel | table.Panel | timeseries.Panel
_SOURCE = kinds.DataSourceRef("prometheus", "${datasource}")
_NODE_PAGE = "/d/gpubus-node?${datasource:queryparam}&${cluster:queryparam}&${__url_time_range}"


class Column(NamedTuple):
    title: str
    query: str
    unit: str = "none"


class Board:
    """Panels fill rows of 24 units, from left to right."""

    def __init__(self, name: str, title: str, description: str) -> None:
        self.name = name
        self._panels = 0
        others = dashboard.DashboardLink("gpubus").type(model.DashboardLinkType.DASHBOARDS)
        self._builder = (
            dashboard.Dashboard(f"gpubus / {title}")
            .uid(f"gpubus-{name}")
            .description(description)
            .tags(["gpubus"])
            .link(others.tags(["gpubus"]).include_vars(True).keep_time(True))
            .time("now-30m", "now")
            .refresh("10s")
            .tooltip(model.DashboardCursorSync.CROSSHAIR)
            .with_variable(
                dashboard.DatasourceVariable("datasource").label("Source").type("prometheus")
            )
        )
        self.variable("cluster", "gpubus_ready")

    def variable(self, label: str, series: str) -> None:
        self._builder.with_variable(
            dashboard.QueryVariable(label)
            .label(label.capitalize())
            .datasource(_SOURCE)
            .query(f"label_values({series}, {label})")
            .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
            .sort(model.VariableSort.NATURAL_ASC)
        )

    def row(self, title: str) -> None:
        self._panels += 1
        self._builder.with_row(dashboard.Row(title).id(self._panels))

    def number(
        self,
        title: str,
        text: str,
        query: str,
        unit: str = "none",
        colors: Sequence[tuple[float | None, str]] = ((None, "text"),),
    ) -> None:
        """Each color holds from its value upward."""
        steps = [model.Threshold(*step) for step in colors]
        panel = (
            stat.Panel()
            .unit(unit)
            .graph_mode(kinds.BigValueGraphMode.NONE)
            .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
            .thresholds(dashboard.ThresholdsConfig().steps(steps))
        )
        self._add(panel.span(4).height(4), title, text, [_query(query).instant()])

    def graph(
        self,
        title: str,
        text: str,
        lines: Mapping[str, str],
        unit: str = "none",
        *,
        span: int = 12,
        stacked: bool = False,
        empty: str = "No data",
    ) -> None:
        """`lines` has the queries by legend."""
        legend = common.VizLegendOptions().show_legend(True).placement(kinds.LegendPlacement.BOTTOM)
        mode = kinds.StackingMode.NORMAL if stacked else kinds.StackingMode.NONE
        panel = (
            timeseries.Panel()
            .unit(unit)
            .min(0)
            .no_value(empty)
            .legend(legend.display_mode(kinds.LegendDisplayMode.LIST))
            .tooltip(common.VizTooltipOptions().mode(kinds.TooltipDisplayMode.MULTI))
            .stacking(common.StackingConfig().mode(mode))
            .fill_opacity(35 if stacked else 0)
        )
        queries = [_query(query).range().legend_format(name) for name, query in lines.items()]
        self._add(panel.span(span).height(8), title, text, queries)

    def table(
        self,
        title: str,
        text: str,
        labels: Sequence[str],
        columns: Sequence[Column],
        *,
        span: int = 12,
        empty: str = "-",
    ) -> None:
        """A line for each combination of the labels."""
        # Grafana tells the values apart by their query's letter, if there are several.
        values = [f"Value #{letter}" for letter in ascii_uppercase[: len(columns)]]
        values = values if len(columns) > 1 else ["Value"]
        names = {label: label.removeprefix("pod_").upper() for label in labels}
        names |= {value: column.title for value, column in zip(values, columns, strict=True)}
        arrangement = {
            "excludeByName": {"Time": True},
            "indexByName": {name: position for position, name in enumerate(names)},
            "renameByName": names,
        }
        panel = (
            table.Panel()
            .no_value(empty)
            .with_transformation(model.DataTransformerConfig(id_val="merge", options={}))
            .with_transformation(
                model.DataTransformerConfig(id_val="organize", options=arrangement)
            )
        )
        for column in columns:
            panel.override_by_name(column.title, [model.DynamicConfigValue("unit", column.unit)])
        if "node" in labels:
            link = {"title": "Show the node", "url": _NODE_PAGE + "&var-node=${__value.raw}"}
            panel.override_by_name("NODE", [model.DynamicConfigValue("links", [link])])
        queries = [_query(c.query).instant().format(PromQueryFormat.TABLE) for c in columns]
        self._add(panel.span(span).height(8), title, text, queries)

    def json(self) -> str:
        built = self._builder.build()
        # The SDK always sets a placement, which hides the links in a menu.
        for link in built.links or ():
            link.placement = None  # type: ignore[assignment]
        return JSONEncoder(sort_keys=True, indent=1).encode(built) + "\n"

    def _add(
        self,
        panel: _Panel,
        title: str,
        text: str,
        queries: Sequence[prometheus.Dataquery],
    ) -> None:
        self._panels += 1
        for letter, query in zip(ascii_uppercase, queries, strict=False):
            panel.with_target(query.ref_id(letter))
        self._builder.with_panel(
            panel.id(self._panels).title(title).description(text).datasource(_SOURCE)
        )


def _query(expression: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(_SOURCE).expr(expression)

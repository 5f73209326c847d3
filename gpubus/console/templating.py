"""The templates, and the wording that they share with the commands."""

from datetime import datetime, tzinfo
from functools import lru_cache
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from gpubus.console.cluster_map import Row
from gpubus.console.palette import Palette
from gpubus.console.sheet import blocks
from gpubus.render import free, queue, quotas
from gpubus.render.format import age, figure, printable, ranges, short_model
from gpubus.render.nodes import node_status
from gpubus.render.starts import start_range
from pipeline.mig import describe_layout

_ROWS_KEPT = 12_000


def environment(palette: Palette, zone: tzinfo) -> Environment:
    templates = Environment(
        loader=PackageLoader("gpubus.console"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )

    @lru_cache(_ROWS_KEPT)
    def drawn(row: Row) -> Markup:
        return Markup(templates.get_template("row.html").render(row=row))

    templates.globals |= {
        "link": _link,
        "badge": palette.badge,
        "blocks": blocks,
        "zone": zone,
    }
    templates.filters |= {
        "drawn": drawn,
        "age": age,
        "figure": figure,
        "layout": describe_layout,
        "node_status": node_status,
        "ranges": ranges,
        "short_model": short_model,
        "start_range": start_range,
        "cards": quotas.number,
        "team_remarks": quotas.remarks,
        "rooms": queue.rooms,
        "other_cards": free.others,
        "free_remarks": free.remarks,
        "time_of_day": lambda at: f"{datetime.fromtimestamp(at, zone):%H:%M:%S %Z}",
        "day_and_time": lambda at: f"{at.astimezone(zone):%b %d %H:%M:%S}",
    }
    return templates


def _link(page: str, **query: object) -> str:
    given = urlencode({key: value for key, value in query.items() if value})
    return f"./{page}?{given}".removesuffix("?")

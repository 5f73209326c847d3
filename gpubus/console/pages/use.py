"""A month's GPU-hours by day, and their CSV."""

import re
from datetime import datetime
from urllib.parse import urlencode

from msgspec.structs import replace

from consumers.accounting.report import Report
from consumers.api.accounts import MOST_S
from gpubus.client.bill import Bill, make_bill, summed_by
from gpubus.console.chart import daily_chart
from gpubus.console.sheet import blocks
from gpubus.console.source import Context, Query, Source, choice
from gpubus.inputs.times import read_period
from gpubus.render.report import csv_text, draw_bill
from pipeline.errors import UsageError

_KEYS = ("namespace", "team", "user", "model")
_EVERY_S = 60
_MOST_ROWS = 1000


async def show(source: Source, query: Query) -> Context:
    month, by = _asked(source, query)

    async def read() -> Context:
        bill = await _bill(source, month, by)
        whole, few = replace(bill, items=summed_by([by], bill.items)), len(bill.items) <= _MOST_ROWS
        return {
            "chart": bill.items and daily_chart(bill.items, by, bill.since, source.palette),
            "totals": blocks(lambda page: draw_bill(page, whole, [by], "")),
            "days": few and blocks(lambda page: draw_bill(page, bill, ["day", by], "")),
        }

    found = await source.readings.get(("use", month, by), read, _EVERY_S)
    return {"found": found, "by": by, "keys": _KEYS, "month": month, "last": _this_month(source)}


async def csv_file(source: Source, query: Query) -> tuple[str, str]:
    """Its name, and its text."""
    month, by = _asked(source, query)
    return f"gpubus-{month}-by-{by}.csv", csv_text(await _bill(source, month, by), ["day", by])


def _asked(source: Source, query: Query) -> tuple[str, str]:
    return query.get("month") or _this_month(source), choice(query, "by", _KEYS)


def _this_month(source: Source) -> str:
    return f"{datetime.now(source.zone):%Y-%m}"


async def _bill(source: Source, month: str, by: str) -> Bill:
    if not re.fullmatch(r"2[0-9]{3}-(0[1-9]|1[0-2])", month) or month > _this_month(source):
        raise UsageError(f"{month[:40]!r} is no past month; write one as {_this_month(source)}")
    start, end = read_period("month", month, datetime.now(source.zone))
    query = [("from", start.isoformat()), ("to", end.isoformat()), ("timezone", str(source.zone))]
    path = "/v1/report?" + urlencode([*query, ("by", "day"), ("by", by)])
    return make_bill(await source.fetch(path, Report, MOST_S + 10), ["day", by], source.zone, None)

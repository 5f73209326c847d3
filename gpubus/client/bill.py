"""A report as the command gives it: in one time zone, and with costs if there are prices."""

from datetime import tzinfo
from functools import cache

from msgspec.structs import asdict, replace

from consumers.accounting.report import Item, Report
from gpubus.inputs.prices import Prices

HOURS = ("gpu_hours", "measured_gpu_hours", "used_gpu_hours")
SPLIT = ("guaranteed_gpu_hours", "borrowed_gpu_hours")
"""They add up to `gpu_hours`."""


class Bill(Report, kw_only=True, omit_defaults=True):
    timezone: str
    currency: str | None = None
    """Given with prices, and empty if the file names none."""
    unpriced_models: tuple[str | None, ...] = ()


def make_bill(report: Report, by: list[str], zone: tzinfo, prices: Prices | None) -> Bill:
    """With prices, the report has to be by model too."""
    bill = replace(
        Bill(timezone=str(zone), **asdict(report)),
        since=report.since.astimezone(zone),
        until=report.until.astimezone(zone),
        unknown=[
            replace(each, since=each.since.astimezone(zone), until=each.until.astimezone(zone))
            for each in report.unknown
        ],
    )
    if prices is None:
        return bill
    price_of, unpriced, priced = cache(prices.of), {}, []
    for item in report.items:
        model = None if item["model"] is None else str(item["model"])
        if (price := price_of(model)) is None:
            unpriced[model] = True
        cost = None if price is None else price * float(item["gpu_hours"] or 0)
        priced.append(item | {"cost": cost})
    items = summed_by(by, priced)
    return replace(bill, items=items, currency=prices.currency, unpriced_models=tuple(unpriced))


def summed_by(keys: list[str], items: list[Item]) -> list[Item]:
    """One item for all those that agree in these keys."""
    keys = [*keys, "parent"] if "team" in keys else keys
    groups: dict[tuple[object, ...], list[Item]] = {}
    for item in items:
        groups.setdefault(tuple(item[key] for key in keys), []).append(item)
    return [{key: group[0][key] for key in keys} | totals(group) for group in groups.values()]


def totals(items: list[Item]) -> Item:
    """Add up the items. The cost is unknown if any item's is, and use only if all are."""
    sums: Item = {}
    for key in (*HOURS, *SPLIT, *(["cost"] if "cost" in items[0] else [])):
        known = [float(value) for item in items if (value := item.get(key)) is not None]
        whole = len(known) == len(items) if key == "cost" else bool(known)
        sums[key] = round(sum(known), 6) if whole else None
    return sums

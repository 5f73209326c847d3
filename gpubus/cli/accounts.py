"""`gpubus report` and `gpubus idle`."""

import contextlib
from collections.abc import Sequence
from datetime import datetime, timedelta
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlencode

import typer

from consumers.accounting.report import LABEL, Item, check_keys
from consumers.accounting.report import Report as Hours
from consumers.api.accounts import MOST_S
from consumers.api.idle import MAX_LIMIT, IdleNamespaces, IdlePods
from consumers.explain.waste import NamespaceWaste, PodWaste
from gpubus.cli.listing import Columns, ListFlags, read_selector
from gpubus.cli.options import flag
from gpubus.cli.output import TABLES, Report
from gpubus.cli.viewing import AccessFlags, TimeZone, ViewFlags
from gpubus.client.bill import make_bill, summed_by
from gpubus.inputs.prices import Prices
from gpubus.inputs.times import read_end, read_period
from gpubus.render.format import printable
from gpubus.render.idle import draw_idle_namespaces, draw_idle_pods
from gpubus.render.report import csv_text, draw_bill, warnings
from pipeline.errors import UsageError
from pipeline.zones import read_zone

IDLE_PODS: Columns[PodWaste] = {
    "name": lambda each: each.pod,
    "pod": lambda each: each.pod,
    "namespace": lambda each: each.namespace,
    "node": lambda each: each.node,
    "gpus": lambda each: each.gpus,
    "idle": lambda each: each.idle_gpu_hours,
    "load": lambda each: each.mean_load_percent,
    "peak": lambda each: each.peak_mib,
    "booked": lambda each: each.booked_mib,
}
IDLE_NAMESPACES: Columns[NamespaceWaste] = {
    "name": lambda each: each.namespace,
    "namespace": lambda each: each.namespace,
    "pods": lambda each: each.pods,
    "gpus": lambda each: each.gpus,
    "idle": lambda each: each.idle_gpu_hours,
    "unused": lambda each: each.unused_mib,
}


async def report(
    access: AccessFlags,
    listing: ListFlags,
    month: Annotated[str | None, flag("month", "Such as 2026-11, nov or last.")] = None,
    since: Annotated[
        str | None, flag("from", "A month, date, time or duration. By default this month.")
    ] = None,
    until: Annotated[
        str | None, flag("to", "The same. A month or date is included. By default now.")
    ] = None,
    timezone: TimeZone = "UTC",
    by: Annotated[
        list[str] | None,
        flag(
            "by",
            "namespace (the default), team, user, job, pod, model, day or label:KEY. Repeatable.",
            metavar="KEY",
        ),
    ] = None,
    prices: Annotated[
        Path | None, flag("prices", "A CSV or YAML file of each model's price for a GPU-hour.")
    ] = None,
    namespaces: Annotated[
        list[str] | None, flag("namespace", "By default all that you may see. Repeatable.", "-n")
    ] = None,
    everywhere: Annotated[bool, flag("all-namespaces", "The default.", "-A")] = False,
    output: Annotated[
        Literal["table", "json", "yaml", "csv", "wide"], flag("output", "Format.", "-o")
    ] = "table",
) -> None:
    """Add up booked and used GPU-hours, for a month or any other span."""
    named = (name.strip() for each in namespaces or () for name in each.split(","))
    scopes = map(ViewFlags(access=access).scope, filter(None, () if everywhere else named))
    only = list(dict.fromkeys(scope.namespace or "" for scope in scopes))
    keys = list(dict.fromkeys(k.strip() for each in by or ["namespace"] for k in each.split(",")))
    check_keys(keys)
    listing.check(columns := _bill_columns(keys, priced=bool(prices)))
    labels = [term.key for term in read_selector(listing.selector).match_expressions]
    kept = list(dict.fromkeys([*keys, "model"] if prices else keys))
    zone, priced = read_zone(timezone), Prices(prices) if prices else None
    query = _span(month, since, until, datetime.now(zone))
    query += [("by", key) for key in dict.fromkeys([*kept, *(LABEL + k for k in labels)])]
    query += [("namespace", name) for name in only]
    if "day" in keys:
        query.append(("timezone", str(zone)))

    def labels_of(item: Item) -> dict[str, str]:
        return {key: str(value) for key in labels if (value := item[LABEL + key])}

    client = await access.server()
    found = await client.fetch(f"/v1/report?{urlencode(query)}", Hours, timeout_s=MOST_S + 10)
    found.namespaces = found.namespaces or only or None
    if labels:  # The server has split the rows by them, and those that match are joined again.
        found.items = summed_by(kept, listing.matching(found.items, labels_of))
    if priced:
        for row, model in priced.strays(str(item["model"] or "") for item in found.items).items():
            text = (
                f"gpubus: the price file's row {row[:60]!r} fits no model in this report; "
                f"the nearest without a row is {model}"
            )
            typer.echo(printable(text), err=True)
    bill = make_bill(found, keys, zone, priced)
    bill.items = listing.sorted(bill.items, columns)
    if output == "csv":
        typer.echo(csv_text(bill, keys), nl=False)
    else:
        draw = partial(draw_bill, bill=bill, by=keys, selector=listing.selector)
        Report(bill, draw).print(output)
    for text in warnings(bill) if output not in TABLES else ():
        typer.echo(f"gpubus: {text}", err=True)


def _bill_columns(by: Sequence[str], *, priced: bool) -> Columns[Item]:
    fields = {key.removeprefix(LABEL).lower(): key for key in by} | {k.lower(): k for k in by}
    fields |= {"gpu-hours": "gpu_hours", "used": "used_gpu_hours"}
    fields |= {"guaranteed": "guaranteed_gpu_hours", "borrowed": "borrowed_gpu_hours"}
    fields |= {"parent": "parent"} if "team" in by else {}
    fields |= {"cost": "cost"} if priced else {}
    return {name: methodcaller("get", field) for name, field in fields.items()}


def _span(
    month: str | None, since: str | None, until: str | None, now: datetime
) -> list[tuple[str, str]]:
    end = read_period("--to", until, now).end if until else None
    if month:
        if since or until:
            raise UsageError("--month is the whole span; drop it, or --from and --to")
        text = f"{month} month" if month.lower() in ("this", "last") else month
        start = end = now
        with contextlib.suppress(UsageError):  # Its advice has forms that are no months.
            start, end = read_period("--month", text, now)
        if end - start < timedelta(days=28):
            raise UsageError(f"--month: {month!r} is no month; write it as 2026-11, or use --from")
    elif since:
        start = read_period("--from", since, now).start
        end = read_end("--to", until, now, start) if until else None
    else:
        last = (end - timedelta(microseconds=1)).astimezone(now.tzinfo) if end else now
        start = read_period("--from", "this month", last).start
    if start.timestamp() >= now.timestamp():  # In one zone, datetimes compare by the clock.
        raise UsageError(f"the span starts in the future, at {start}; check the year")
    return [(key, each.isoformat()) for key, each in (("from", start), ("to", end)) if each]


async def idle(
    viewing: ViewFlags,
    listing: ListFlags,
    by: Annotated[Literal["pod", "namespace"], flag("by", "What a row is.")] = "pod",
    limit: Annotated[int, flag("limit", "Show the worst so many.", min=1, max=10_000)] = 50,
) -> Report:
    """Rank running pods by the GPU-hours that they have left idle, in all namespaces unless -n."""
    listing.check(IDLE_PODS if by == "pod" else IDLE_NAMESPACES)
    if listing.selector and by != "pod":
        raise UsageError("-l chooses pods, and the sums of namespaces have no labels; drop --by")
    scope = viewing.narrowed()
    fetched = MAX_LIMIT if listing.selector or listing.sort_by else limit
    only = {"namespace": scope.namespace} if scope.namespace else {}
    path = "/v1/idle?" + urlencode({"by": by, "limit": fetched} | only)
    client = await viewing.access.server()
    if by == "pod":
        pods = await client.fetch(path, IdlePods)
        if listing.selector:
            chosen = listing.matching(await client.pods(), lambda pod: pod.labels)
            names = {(pod.namespace, pod.name) for pod in chosen}
            pods.items = [each for each in pods.items if (each.namespace, each.pod) in names]
            pods.matched = len(pods.items)
            pods.unknown_pods = sum(each.idle_seconds is None for each in pods.items)
        pods.items = listing.sorted(pods.items, IDLE_PODS)[:limit]
        return listing.report(pods, pods.matched, lambda page: draw_idle_pods(page, pods, scope))
    spaces = await client.fetch(path, IdleNamespaces)
    spaces.items = listing.sorted(spaces.items, IDLE_NAMESPACES)[:limit]
    return Report(spaces, lambda page: draw_idle_namespaces(page, spaces, scope))

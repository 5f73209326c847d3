"""`gpubus history`."""

import contextlib
from datetime import datetime, tzinfo
from typing import Annotated
from urllib.parse import urlencode

from consumers.api.accounts import Holder, Holders
from consumers.api.history import Entry, History
from gpubus.cli.listing import Columns, ListFlags, SortBy
from gpubus.cli.naming import read_subject
from gpubus.cli.options import flag
from gpubus.cli.output import Report
from gpubus.cli.viewing import TimeZone, ViewFlags
from gpubus.client.scope import Scope
from gpubus.inputs.times import duration_s, read_end, read_period
from gpubus.render.format import clock
from gpubus.render.history import draw_history, draw_holders
from pipeline.errors import GpubusError, UsageError
from pipeline.lineage import named_by
from pipeline.topics import DECISIONS_KEPT_DAYS
from pipeline.zones import read_zone

_TIMEOUT_S = 120
# Times and the indexes of cards rise, as they do without --sort-by.
DECISIONS: Columns[Entry] = {
    "time": lambda entry: -entry.time.timestamp(),
    "what": lambda entry: entry.kind,
    "node": lambda entry: entry.node,
    "gpu": lambda entry: max((-i for i in entry.gpu_indexes if i is not None), default=None),
    "pod": lambda entry: entry.pod,
}
HOLDERS: Columns[Holder] = {
    "gpu": lambda each: None if each.gpu is None else -each.gpu,
    "model": lambda each: each.model,
    "pod": lambda each: each.pod,
    "share": lambda each: each.gpu_share,
    "since": lambda each: -each.started_at.timestamp() if each.started_at else None,
}


async def history(
    viewing: ViewFlags,
    node: Annotated[str | None, flag("node", "Only about this node.")] = None,
    pod: Annotated[
        str | None,
        flag("pod", "Only about this pod or workload, as why takes it: NAME, or job/NAME."),
    ] = None,
    since: Annotated[
        str | None,
        flag("since", "Such as 30m or 7d, or a date and time. By default 1h, and 7d with --pod."),
    ] = None,
    limit: Annotated[int, flag("limit", "Show the newest so many.", min=1, max=10_000)] = 200,
    until: Annotated[str | None, flag("until", "The same. A date is included.")] = None,
    gpu: Annotated[int | None, flag("gpu", "Only about this card of --node.", min=0)] = None,
    at: Annotated[
        str | None, flag("at", "Show who held the cards of --node at this time, such as 03:00.")
    ] = None,
    timezone: TimeZone = "UTC",
    sort_by: SortBy = "",
) -> Report:
    """Show past binds, refusals, preemptions and health changes, or who held a card."""
    if node is None and (at or gpu is not None):
        raise UsageError(f"{'--at' if at else '--gpu'} asks about one node; add --node")
    if at and (since or until or pod or viewing.namespace):
        raise UsageError("--at shows all pods at one moment; drop --since, --until, --pod and -n")
    listing = ListFlags(sort_by=sort_by)  # A decision keeps no labels, so there is no -l.
    listing.check(HOLDERS if at else DECISIONS)
    # A node's events are in no namespace, so the context's applies only to --pod.
    subject = read_subject(viewing, pod) if pod else None
    scope = subject.scope if subject else viewing.scope() if viewing.namespace else Scope(None)
    filters = {
        "node": node,
        "namespace": scope.namespace,
        "job": subject and subject.job,
        "gpu": gpu,
    }
    query = {key: value for key, value in filters.items() if value not in (None, "")}
    zone = read_zone(timezone)
    if at:
        path = "/v1/holders?" + urlencode(query | {"at": _moment(at, zone)})
        held = await (await viewing.access.server()).fetch(path, Holders, timeout_s=_TIMEOUT_S)
        held.items = listing.sorted(held.items, HOLDERS)
        return Report(held, lambda page: draw_holders(page, held, zone))
    span, words = _span(
        since or (f"{DECISIONS_KEPT_DAYS}d" if pod and not until else None), until, zone
    )

    async def read(**changed: str) -> History:
        asked = query | span | {"limit": limit} | changed
        path = "/v1/history?" + urlencode(asked)
        found = await (await viewing.access.server()).fetch(path, History, timeout_s=_TIMEOUT_S)
        if "job" in asked:  # A server that has yet to be upgraded answers for the whole namespace.
            named = named_by(str(asked["job"]))
            found.items = [e for e in found.items if named((e.pod or "").partition("/")[2], e.jobs)]
        return found

    found = await read()
    if subject and subject.kind and subject.prefix and not found.items:
        with contextlib.suppress(GpubusError):  # A namespace may be named `job`.
            found = await read(namespace=subject.prefix, job=subject.name)
    found.items = listing.sorted(found.items, DECISIONS)
    return Report(found, lambda page: draw_history(page, found, words, zone))


def _moment(text: str, zone: tzinfo) -> str:
    start, end = read_period("--at", text, datetime.now(zone))
    if start != end:
        raise UsageError(f"--at: {text!r} has no time of day; add one, as in '{start:%F} 03:00'")
    return start.isoformat()


def _span(since: str | None, until: str | None, zone: tzinfo) -> tuple[dict[str, object], str]:
    """The query's part, and the same in words. Without --since it is the hour before its end."""
    now = datetime.now(zone)
    if not until and (seconds := duration_s(since or "1h")):
        return {"since": seconds}, since or "1h"
    first, end = read_period("--until", until or "now", now)
    if since:
        first = read_period("--since", since, now).start
        end = read_end("--until", until or "now", now, first)
    elif first == end:
        first = read_period("--since", "1h", end).start
    span: dict[str, object] = {"from": first.isoformat()}
    words = f"from {clock(first)} to {clock(end)}"
    return span | ({"until": end.isoformat()} if until else {}), words

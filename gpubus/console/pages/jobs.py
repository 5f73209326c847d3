"""One job's timeline and how it stands, or with no name the latest evictions."""

import asyncio
from functools import partial
from urllib.parse import urlencode

from consumers.api.history import History
from consumers.api.timeline import Timeline
from gpubus.cli.naming import read_subject
from gpubus.cli.output import Report
from gpubus.cli.why import why
from gpubus.console.source import SELDOM_S, Context, Query, Source, choice
from gpubus.inputs.times import duration_s
from gpubus.workloads.why import WorkloadAnswer
from pipeline.errors import GpubusError

_SPANS = {"24h": "Last day", "7d": "Last week"}


async def show(source: Source, query: Query) -> Context:
    name, since = query.get("name", "").strip(), choice(query, "since", [*_SPANS])
    context: Context = {"name": name, "since": since, "spans": _SPANS}
    get = partial(source.readings.get, every_s=SELDOM_S)
    if name:
        context["past"], context["now"] = await asyncio.gather(
            get(("timeline", name), partial(_timeline, source, name)),
            get(("why", name), partial(_why, source, name)),
        )
    else:
        path = f"/v1/history?evicted=true&since={duration_s(since)}"
        context["past"] = await get(path, partial(source.fetch, path, History))
    return context


async def _timeline(source: Source, name: str) -> Timeline:
    subject = read_subject(source.flags, name)
    query = urlencode({"namespace": subject.scope.namespace, "job": subject.job})
    return await source.fetch(f"/v1/timeline?{query}", Timeline)


async def _why(source: Source, name: str) -> Report:
    """That a job has gone is news, so an error replaces the last answer."""
    try:
        report = await why(source.flags, name)
    except GpubusError as error:
        text = str(error)
        return Report(None, lambda page: page.say(f"{text[:1].upper()}{text[1:]}.", "dim"))
    if isinstance(report.data, WorkloadAnswer):
        report.data.timeline = None  # The page has drawn it.
    return report

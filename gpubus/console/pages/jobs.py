"""One job's timeline and how it stands, or with no name the latest evictions."""

import asyncio
from dataclasses import replace
from functools import partial
from urllib.parse import urlencode

from consumers.api.history import History
from consumers.api.timeline import Timeline
from gpubus.cli.naming import read_subject
from gpubus.cli.output import Report
from gpubus.cli.viewing import ViewFlags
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
        flags = await _at_home(source)
        context["past"], context["now"] = await asyncio.gather(
            get(("timeline", name), partial(_timeline, source, flags, name)),
            get(("why", name), partial(_why, flags, name)),
        )
    else:
        path = f"/v1/history?evicted=true&since={duration_s(since)}"
        context["past"] = await get(path, partial(source.fetch, path, History))
    return context


async def _at_home(source: Source) -> ViewFlags:
    """A name alone is sought in the context's namespace, or else in a tenant's first."""
    own = await source.own_namespaces()
    if own and source.flags.access.namespace not in own:
        return replace(source.flags, namespace=own[0])
    return source.flags


async def _timeline(source: Source, flags: ViewFlags, name: str) -> Timeline:
    subject = read_subject(flags, name)
    query = urlencode({"namespace": subject.scope.namespace, "job": subject.job})
    return await source.fetch(f"/v1/timeline?{query}", Timeline)


async def _why(flags: ViewFlags, name: str) -> Report:
    """That a job has gone is news, so an error replaces the last answer."""
    try:
        report = await why(flags, name)
    except GpubusError as error:
        text = str(error)
        return Report(None, lambda page: page.say(f"{text[:1].upper()}{text[1:]}.", "dim"))
    if isinstance(report.data, WorkloadAnswer):
        report.data.timeline = None  # The page has drawn it.
    return report

"""Picks the jobs and model servers that a command names."""

import time
from functools import cache

import typer

from gpubus.client.discovery import Access
from gpubus.client.scope import Scope
from gpubus.workloads.jobs import Job, read_jobs
from gpubus.workloads.kinds import kind_named
from gpubus.workloads.reading import Reader
from gpubus.workloads.serving import Serving, read_servings, serving_type
from gpubus.workloads.trainers import TYPES
from pipeline.errors import GpubusError, UsageError

_LISTED = 8


class MissingError(GpubusError):
    """Nothing has the name."""


async def choose_jobs(
    access: Access, scope: Scope, name: str | None, kind: str | None
) -> list[Job]:
    """The jobs that match. With a name, there must be exactly one."""
    if kind is not None:
        words = {kind.lower(), f"{kind.lower()}job", kind_named(kind)}
        spelt = [each for each in TYPES if each in words]
        if not kind or not spelt:
            raise UsageError(f"--type: {kind!r} is no job type; use one of {', '.join(TYPES)}")
        kind = spelt[0]
    async with access.cluster() as client:
        reader = Reader(client, await access.reach(scope, client))
        jobs = await read_jobs(reader, time.time())
    if denied := tuple(reader.denied):
        _warn_once(denied)
    jobs = [job for job in jobs if name in (None, job.name) and kind in (None, job.trainer)]
    if name is not None:
        found = [f"{scope.label(job.namespace, job.name)} ({job.trainer})" for job in jobs]
        _require_one(found, f"{kind or 'job'} named {name}", scope, "--type")
    return jobs


@cache
def _warn_once(denied: tuple[str, ...]) -> None:
    """With --watch the jobs are read again and again."""
    typer.echo(
        f"warning: you may not list {', '.join(denied)}, so any such job is missing or shown as "
        "its Jobs; ask an administrator for the role gpubus-workloads",
        err=True,
    )


async def choose_servings(
    access: Access, scope: Scope, name: str | None, kind: str | None, version: str | None
) -> list[Serving]:
    """The model servers that match. With a name, there must be exactly one."""
    async with access.cluster() as client:
        servings = await read_servings(
            Reader(client, await access.reach(scope, client)), time.time()
        )
    kind = None if kind is None else serving_type(kind, servings)
    servings = [
        each
        for each in servings
        if name in (None, each.name)
        and kind in (None, each.type)
        and version in (None, each.version)
    ]
    if name is not None:
        found = [f"{scope.label(s.namespace, s.name)} ({s.type}, {s.version})" for s in servings]
        words = (kind, "serving job named", name, version and f"of version {version}")
        _require_one(found, " ".join(filter(None, words)), scope, "--type or --version")
    return servings


def _require_one(found: list[str], what: str, scope: Scope, flags: str) -> None:
    if not found:
        raise MissingError(scope.missing(what))
    if len(found) > 1:
        listed = ", ".join(found[:_LISTED]) + (", ..." if len(found) > _LISTED else "")
        flags = flags if scope.namespace else f"-n, {flags}"
        raise GpubusError(f"found more than one {what}: {listed}; choose with {flags}")

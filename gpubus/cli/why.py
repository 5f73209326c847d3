"""`gpubus why`."""

import re
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated
from urllib.parse import urlencode

import typer
from msgspec.structs import asdict

from consumers.explain.answers import Answer
from gpubus.cli.naming import read_subject
from gpubus.cli.options import flag
from gpubus.cli.output import Report
from gpubus.cli.viewing import ViewFlags
from gpubus.client.discovery import Access
from gpubus.client.scope import Scope
from gpubus.client.server import DeniedError
from gpubus.render.why import draw_answer, draw_workload
from gpubus.workloads.kinds import KNOWN, OPERATORS, kind_named
from gpubus.workloads.past import gone_answer, past_notes, past_of
from gpubus.workloads.reading import Reader
from gpubus.workloads.why import WorkloadAnswer, explain_gang, explain_workload, only_home
from gpubus.workloads.why_operators import explain_operated, find_workload
from pipeline.errors import GpubusError, UsageError
from pipeline.kube.objects import Named, Pod

_TIMEOUT_S = 120
_KINDS = ("gang", *OPERATORS, "deployment", "job", "statefulset", "daemonset", "replicaset")
"""A name alone is sought in this order, as an operator's object shares it with what it makes."""
_IMPLIED = "implied gang"
"""One that no marker names. Only the server knows its members."""
_NAME = r"[\w.@-]{1,253}"


async def why(
    viewing: ViewFlags,
    pod: Annotated[
        str,
        typer.Argument(
            help="A pod's [NAMESPACE/]NAME, or KIND/NAME, as in job/, deploy/, jobset/ or gang/."
        ),
    ],
    nearest: Annotated[int, flag("nearest", "How many nodes to show.", min=1, max=5000)] = 3,
    name: Annotated[
        str | None, typer.Argument(help="The name, if the first word is a kind: deploy NAME.")
    ] = None,
) -> Report:
    """Say why a pod, workload or gang waits or was killed, and what would start it."""
    one_word = name is None
    if name is not None:
        if not kind_named(pod):
            raise UsageError(
                f"{pod[:60]!r} is no kind, such as pod, deploy or job; "
                "ask about one thing, as NAME, KIND/NAME or KIND NAME"
            )
        home, slash, name = name.rpartition("/")
        pod = f"{home}{slash}{pod}/{name}"
    access, subject = viewing.access, read_subject(viewing, pod)
    scope, kind, name, prefix = subject

    async def ask(key: str) -> Answer:
        query = urlencode({"pod": key, "nearest": nearest})
        return await (await access.server()).fetch(f"/v1/why?{query}", Answer, timeout_s=_TIMEOUT_S)

    async def of_pod(namespace: str | None) -> Report:
        if namespace is None:
            homes = {p.namespace for p in await (await access.server()).pods() if p.name == name}
            if not homes:
                raise GpubusError(f"found no GPU pod named {name}; `gpubus top pod -A` lists them")
            namespace = only_home("pod", name, homes)
        answer = await ask(f"{namespace}/{name}")
        if answer.state not in ("terminating", "ended"):
            return Report(answer, lambda page: draw_answer(page, answer))
        past = await past_of(access, answer.pod.partition("/")[0], f"pod/{name}")
        answer.notes += past_notes(past)
        data = asdict(answer) | {"timeline": past}
        return Report(data, partial(draw_answer, answer=answer, past=past or ()))

    async def of_workload(*kinds: str) -> Report:
        async with access.cluster() as cluster:
            reader = Reader(cluster, reach := await access.reach(scope, cluster))

            async def explain(kind: str) -> WorkloadAnswer | None:
                if kind == _IMPLIED:
                    listed = await (await access.server()).pods()
                    uids = {each.uid for each in listed if each.gang == name}
                    pods = await reader.list("pods", Pod) if uids else []
                    return await explain_gang(
                        [p for p in pods if p.metadata.uid in uids], name, ask
                    )
                if kind not in OPERATORS:
                    answers = {
                        each.namespace or "": answer
                        for each in reach.parts
                        if (
                            answer := await explain_workload(
                                cluster, kind, each.namespace, name, ask
                            )
                        )
                    }
                    only_home(kind, name, set(answers))
                    return next(iter(answers.values()), None)
                job = await find_workload(reader, kind, name, if_allowed=len(kinds) > 1)
                return await explain_operated(cluster, kind, job, ask) if job else None

            sought = (*kinds, _IMPLIED) if "gang" in kinds else kinds
            for each in sought if re.fullmatch(_NAME, name) else ():
                if found := await explain(each):
                    found.timeline = await past_of(access, *found.workload.split("/", 1))
                    found.notes += past_notes(found.timeline)
                    return Report(found, partial(draw_workload, answer=found))
        where = f"namespace {scope.namespace}" if scope.namespace else "the cluster"
        if kinds[0] == "cronjob":
            raise GpubusError(
                f"{where} has no Job of a cronjob named {name}; check the name, or wait for its run"
            )
        raise GpubusError(f"{where} has no {kinds[0]} named {name}; check the name, or try -A")

    # A namespace may be named `job`, and `gpubus queue` writes a gang as it does a pod.
    tries: list[Callable[[], Awaitable[Report]]] = [partial(of_pod, scope.namespace)]
    if kind is None:
        tries.append(partial(of_workload, *_KINDS))
    elif kind != "pod":
        tries = [partial(of_workload, kind)]
    if kind and one_word and prefix:
        tries.append(partial(of_pod, prefix))
    errors = []
    for attempt in tries:
        try:
            return await attempt()
        except GpubusError as error:
            errors.append(error)
    missing = " has no " in str(errors[0]) or "found no " in str(errors[0])
    if (
        missing
        and scope.namespace
        and (gone := await gone_answer(access, scope.namespace, subject.job))
    ):
        if any(isinstance(error, DeniedError) for error in errors):
            gone.summary = (
                f"The namespace {scope.namespace} has no pod named {name} now. It may have a "
                "workload of that name, which you may not list."
            )
        return Report(gone, partial(draw_workload, answer=gone))
    if not kind and prefix and "has no pod" in str(errors[0]):
        raise await _kind_or_namespace(access, prefix, errors[0])
    raise errors[0]


async def _kind_or_namespace(access: Access, word: str, error: GpubusError) -> GpubusError:
    """The error for a `word/NAME` that names nothing."""
    try:
        async with access.cluster() as cluster:
            exists = bool(await Reader(cluster, Scope(None)).list("namespaces", Named, name=word))
    except GpubusError:  # Few people may list namespaces.
        return GpubusError(f"{error}; if {word!r} is meant as a kind, why knows only {KNOWN}")
    text = f"{word!r} is no namespace, and no kind that why knows; use one of {KNOWN}"
    return error if exists else GpubusError(text)

"""`gpubus why` and `gpubus history`."""

import re
from typing import TYPE_CHECKING, Annotated
from urllib.parse import urlencode

import typer

from gpubus.cli.options import flag
from gpubus.cli.viewing import Viewing, with_view_flags
from gpubus.client.scope import Scope
from pipeline.errors import GpubusError, UsageError

if TYPE_CHECKING:
    from gpubus.client.server import ServerClient

_UNITS_S = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_TIMEOUT_S = 120


@with_view_flags
def why(
    viewing: Viewing,
    pod: Annotated[str, typer.Argument(help="NAME, or NAMESPACE/NAME.")],
    nearest: Annotated[int, flag("nearest", "How many nodes to show.", min=1, max=5000)] = 3,
) -> None:
    """Say what stands between a pod and each card, and the smallest change that would place it."""
    from consumers.api.why import Answer
    from gpubus.cli.showing import Report
    from gpubus.render.why import draw_answer

    access, (scope, name) = viewing.access, viewing.locate(pod)

    async def read() -> Report:
        client = await access.server()
        namespace = scope.namespace or await _namespace_of(client, str(name))
        query = urlencode({"pod": f"{namespace}/{name}", "nearest": nearest})
        answer = await client.fetch(f"/v1/why?{query}", Answer, timeout_s=_TIMEOUT_S)
        return Report(answer, lambda page: draw_answer(page, answer))

    viewing.show(read)


async def _namespace_of(client: "ServerClient", name: str) -> str:
    homes = sorted({pod.namespace for pod in await client.pods() if pod.name == name})
    if not homes:
        raise GpubusError(f"found no GPU pod named {name}; `gpubus top pod -A` lists them")
    if len(homes) > 1:
        raise GpubusError(f"{', '.join(homes)} each have a pod named {name}; choose with -n")
    return homes[0]


@with_view_flags
def history(
    viewing: Viewing,
    node: Annotated[str | None, flag("node", "Only about this node.")] = None,
    pod: Annotated[str | None, flag("pod", "Only about this pod: NAME, or NAMESPACE/NAME.")] = None,
    since: Annotated[str, flag("since", "How far back, such as 30m, 12h or 7d.")] = "1h",
    limit: Annotated[int, flag("limit", "Show the newest so many.", min=1, max=10_000)] = 200,
) -> None:
    """Show past binds, refusals, preemptions and health changes, from the bus."""
    from consumers.api.history import History
    from gpubus.cli.showing import Report
    from gpubus.render.history import draw_history

    # A node's events are in no namespace, so the context's applies only to --pod.
    scope, name = viewing.locate(pod) if pod or viewing.namespace else (Scope(None), None)
    filters = {"node": node, "namespace": scope.namespace, "pod": name}
    query = {key: text for key, text in filters.items() if text}
    path = "/v1/history?" + urlencode(query | {"since": _seconds(since), "limit": limit})

    async def read() -> Report:
        client = await viewing.access.server()
        found = await client.fetch(path, History, timeout_s=_TIMEOUT_S)
        return Report(found, lambda page: draw_history(page, found, since))

    viewing.show(read)


def _seconds(duration: str) -> int:
    part = r"([0-9]{1,9})([smhd])"
    seconds = sum(int(count) * _UNITS_S[unit] for count, unit in re.findall(part, duration))
    if not seconds or not re.fullmatch(f"(?:{part})+", duration):
        raise UsageError(f"--since: {duration!r} is no duration; write it as 90s, 1h30m or 7d")
    return seconds

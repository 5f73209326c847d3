"""`gpubus why` and `gpubus history`."""

from typing import TYPE_CHECKING, Annotated
from urllib.parse import urlencode

import typer

from gpubus.cli._history import history
from gpubus.cli.options import flag
from gpubus.cli.viewing import Viewing, with_view_flags
from pipeline.errors import GpubusError

if TYPE_CHECKING:
    from gpubus.client.server import ServerClient

__all__ = ["history", "why"]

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

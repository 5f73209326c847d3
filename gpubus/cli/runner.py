"""Makes a function a command: gives it all of its flags, runs it, and prints what it returns."""

import asyncio
import functools
import gc
import inspect
from collections.abc import Callable
from typing import Any

from gpubus.cli.options import bound, flags_of


def with_flags(command: Callable[..., Any]) -> Callable[..., None]:
    """It may be a coroutine. A Report that it returns is printed, and read again under --watch."""
    parameters = {each.name: each for each in flags_of(command)}

    @functools.wraps(command)
    def run(**values: Any) -> None:
        if not gc.isenabled():
            gc.freeze()  # What was imported stays, so no collection needs to look at it.
            gc.enable()
        call = bound(command, values)
        if values.get("watch"):
            from gpubus.cli.watching import watch_until_signal

            watch_until_signal(call, values["output"], values["interval_s"])
        elif report := asyncio.run(call()) if inspect.iscoroutinefunction(command) else call():
            report.print(values["output"])

    run.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
    run.__annotations__ = {name: each.annotation for name, each in parameters.items()}
    return run

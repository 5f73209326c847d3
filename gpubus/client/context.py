"""The running command's `--context`, which every `Access` that the command makes will use."""

from contextvars import ContextVar

chosen_context: ContextVar[str | None] = ContextVar("chosen_context", default=None)

"""How the range in which a job will start is worded."""

from consumers.explain.answers import Start

_UNITS = (("d", 86400), ("h", 3600), ("m", 60))


def start_range(start: Start | None) -> str:
    """For a table's cell: `~25m (10m-2h)`, `~25m (10m or more)`, `within 10m` or `unknown`."""
    if start is None:
        return "unknown"
    earliest, likely = _about(start.earliest_seconds), _about(start.likely_seconds)
    if start.basis != "history":
        return f"within {likely}"
    if start.latest_seconds is None:
        return f"~{likely} ({earliest} or more)"
    latest = _about(start.latest_seconds)
    return f"~{likely}" if earliest == latest else f"~{likely} ({earliest}-{latest})"


def start_sentence(start: Start | None) -> str:
    if start is None:
        return "When it will start is unknown."
    if start.basis == "history":
        return f"It should start in {start_range(start)}, going by how long jobs have run here."
    why = ", going by the deadlines of the pods before it" if start.basis == "deadlines" else ""
    return f"It should start {start_range(start)}{why}."


def _about(seconds: int) -> str:
    """Rounded, in the largest unit of which there are two, and at least a minute."""
    whole = (f"{round(seconds / size)}{unit}" for unit, size in _UNITS if seconds >= 2 * size)
    return next(whole, "2m" if seconds > 90 else "1m")

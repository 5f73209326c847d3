"""Time zones, as people type them."""

import contextlib
import re
from datetime import UTC, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo, available_timezones

from pipeline.errors import UsageError

_OFFSET = re.compile(r"(?:utc|gmt)?([+-])(\d\d?)(?::?(\d\d))?", re.ASCII)


def read_zone(name: str) -> tzinfo:
    text = name.strip().lower().replace(" ", "_")
    if text in ("z", "utc", "gmt"):
        return UTC
    if match := _OFFSET.fullmatch(text):
        offset = timedelta(hours=int(match[2]), minutes=int(match[3] or 0))
        with contextlib.suppress(ValueError):
            return timezone(-offset if match[1] == "-" else offset)
    for known in available_timezones():
        if known.lower() == text:
            return ZoneInfo(known)
    raise UsageError(
        f"--timezone: {name[:60]!r} is not known; write it as Europe/Berlin, UTC or +05:30"
    )

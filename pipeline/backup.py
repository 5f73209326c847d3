"""The file of `gpubus accounts export`. This is a stored, public format: see docs/formats.md.

It is JSON lines, compressed with gzip: a `Header`, a `Line` for each record, and a `Trailer`.
"""

from msgspec import Raw, Struct

FORMAT, VERSION = "gpubus-accounts", 1


class Header(Struct):
    format: str
    version: int


class Line(Struct):
    log: int
    """Logs are numbered from 0, and follow each other. The first is the servers' own, and each
    other was an import."""
    record: Raw
    """An `AccountRecord`."""


class Trailer(Struct):
    records: int
    """How many lines there are between the header and this."""
    malformed: int = 0
    """Records of the topic that were no accounts, and are left out."""

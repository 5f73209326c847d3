"""How `why` and `history` read the name of a pod or of a workload."""

import re
from typing import NamedTuple

from gpubus.cli.viewing import ViewFlags
from gpubus.client.scope import Scope
from gpubus.workloads.kinds import KNOWN, kind_named
from pipeline.errors import UsageError

_NAMESPACE = r"[-a-z0-9]*"


class Subject(NamedTuple):
    scope: Scope
    kind: str | None
    name: str
    prefix: str | None
    """The one word before the name, which may be meant as a kind or as a namespace."""

    @property
    def job(self) -> str:
        """As the server's history takes it."""
        return f"{self.kind}/{self.name}" if self.kind else self.name


def read_subject(viewing: ViewFlags, words: str) -> Subject:
    """Such as `NAME`, `NAMESPACE/NAME`, `KIND/NAME` or `NAMESPACE/KIND/NAME`."""
    *before, name = words.split("/")
    kind = kind_named(before[-1]) if before else None
    if (
        before
        and not kind
        and before[0] != "pod"
        and not re.fullmatch(_NAMESPACE, "/".join(before))
    ):
        raise UsageError(f"{before[-1][:60]!r} is no kind that why knows; use one of {KNOWN}")
    if len(before) == 2 and kind:
        scope = viewing.scope(before[0])
    else:
        scope = viewing.locate(name if kind else words)[0]
    return Subject(scope, kind, name, before[0] if len(before) == 1 else None)

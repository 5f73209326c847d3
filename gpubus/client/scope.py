"""The namespaces that a command looks at."""

from dataclasses import dataclass
from urllib.parse import quote


@dataclass(frozen=True)
class Scope:
    namespace: str | None
    """None is all of them."""
    own: tuple[str, ...] = ()
    """All of them, for someone who may not list things across the cluster."""

    @property
    def parts(self) -> "list[Scope]":
        """The API server can list each in one call."""
        return [Scope(each) for each in self.own] or [self]

    def holds(self, namespace: str) -> bool:
        return self.namespace in (None, namespace)

    def label(self, namespace: str, name: str) -> str:
        return name if self.namespace else f"{namespace}/{name}"

    def path(self, api: str, plural: str) -> str:
        within = f"/namespaces/{quote(self.namespace, safe='')}" if self.namespace else ""
        return f"{api}{within}/{plural}"

    def none_of(self, what: str) -> str:
        if self.namespace is None:
            return f"There is no {what} in any namespace{' of yours' * bool(self.own)}."
        return f"There is no {what} in namespace {self.namespace}; -A looks in all."

    def missing(self, what: str) -> str:
        if self.namespace is None:
            return f"found no {what} in any namespace; leave out the name to list them"
        return f"found no {what} in namespace {self.namespace}; check the name, or try -A"

"""What the pages of one console share."""

from collections.abc import Mapping, Sequence
from datetime import tzinfo
from functools import partial
from typing import Any, TypeVar

from consumers.api.items import Listing, OwnRights
from gpubus.cli.viewing import ViewFlags
from gpubus.client.discovery import Access
from gpubus.console.cluster_map import ClusterMap
from gpubus.console.node_watch import NodeWatch
from gpubus.console.palette import Palette
from gpubus.console.readings import Reading, Readings

T = TypeVar("T")
Query = Mapping[str, str]
Context = dict[str, Any]
"""For a template. The readings among its values decide how old the page is."""

SELDOM_S = 10
_RIGHTS_S = 60


class Source:
    def __init__(self, access: Access, zone: tzinfo) -> None:
        self.zone = zone
        self.flags = ViewFlags(access=access)
        """For the commands' own functions, as if nothing but the cluster were given."""
        self._rights = partial(self.fetch, "/v1/rights", OwnRights)
        self.readings = Readings(ping=self._rights)
        self.nodes = NodeWatch(access)
        self.palette = Palette()
        self.map = ClusterMap(self.palette)

    def close(self) -> None:
        self.nodes.close()
        self.readings.close()

    async def fetch(self, path: str, kind: type[T], timeout_s: float = 30) -> T:
        return await (await self.flags.access.server()).fetch(path, kind, timeout_s=timeout_s)

    async def own_namespaces(self) -> list[str] | None:
        """None if the caller sees all of them, or if that is not known."""
        rights = (await self.readings.get("rights", self._rights, _RIGHTS_S)).value
        return rights.namespaces if rights else None

    async def listed(self, path: str, kind: type[Listing[T]]) -> Reading[list[T]]:
        async def read() -> list[T]:
            return (await self.fetch(path, kind)).items

        return await self.readings.get(path, read)


def choice(query: Query, key: str, choices: Sequence[str]) -> str:
    """The first, unless the query has another."""
    return query[key] if query.get(key) in choices else choices[0]

"""Whether a server's memory grows with the pods that it has seen.

Resident memory cannot tell, as caches fill and the allocator keeps what is freed. So the live
objects are counted instead, each time with the cluster empty.
"""

from collections import Counter
from typing import NamedTuple

from benchmarks.chaos.census import Census

_BYTES_A_POD = 50
"""Less than it takes to remember one UID."""
_ALLOWANCE = 512 * 1024
"""For open connections, tables that have grown, and what is made on first use."""
_SHOWN = 6


class Sample(NamedTuple):
    pid: int
    pods: int
    """All that had been bound by then."""
    census: Census


class Growth(NamedTuple):
    before: Sample
    after: Sample

    @property
    def pods(self) -> int:
        return self.after.pods - self.before.pods

    @property
    def by_holder(self) -> Counter[str]:
        grown = Counter(self.after.census.unbounded)
        grown.subtract(self.before.census.unbounded)
        return grown

    @property
    def limit(self) -> int:
        return _ALLOWANCE + _BYTES_A_POD * self.pods

    @property
    def leaks(self) -> bool:
        return self.by_holder.total() > self.limit

    def __str__(self) -> str:
        most = (f"{name} {size / 1024:+.0f}" for name, size in self.by_holder.most_common(_SHOWN))
        early, late = (sum(each.census.bounded.values()) / 2**20 for each in self)
        return (
            f"{self.by_holder.total() / 1024:+.0f} KiB in {self.pods} pods, where "
            f"{self.limit / 1024:.0f} are allowed ({', '.join(most)}). Bounded stores went from "
            f"{early:.1f} MiB to {late:.1f}"
        )

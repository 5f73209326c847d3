"""What a step of the scheduler asks of the cluster. Each is answered with `Scheduler.done`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from pipeline.evictions import Cause


@dataclass(frozen=True, eq=False)
class Wake:
    """Send a waiting pod back to kube-scheduler, which tries it again after any edit."""

    uid: str
    pod: str
    """`namespace/name`."""
    again: bool = False
    """An earlier try has failed."""
    gated: bool = False
    """The edit is the removal of our gate."""
    nominee: str | None = None
    """To be written first: the node that it is to try before all others, or "" for none."""


@dataclass(frozen=True, eq=False)
class Tell:
    """Write on a gated pod why it waits, unless it has changed since this version."""

    uid: str
    pod: str
    version: str
    reason: str
    message: str


@dataclass(frozen=True, eq=False)
class Annotate:
    uid: str
    pod: str
    annotations: Mapping[str, str | None]
    """None removes one."""


@dataclass(frozen=True, eq=False)
class Evict:
    """Evict these pods in this order, once a dry run has shown that all of them may go."""

    victims: Sequence[str]
    """UIDs. The members of a gang stand together."""
    cause: Cause
    text: str
    job: str = ""
    """The name of the job that they make room for."""
    claims: Sequence[Annotate] = ()
    """To be written between the dry run and the first eviction."""
    needed: Callable[[], bool] = field(default=lambda: True)
    """To be asked just before each pod or gang. The rest is left out once it says no."""
    for_job: str = ""
    """The pod or gang that `text` names as the one to get the room, as `namespace/name`."""


Action = Wake | Tell | Annotate | Evict

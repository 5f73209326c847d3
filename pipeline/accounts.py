"""The records of the accounts topic. This is a stored, public format: see docs/formats.md.

A tenure says all that is known of a pod since its start, so the newest wins, and a duplicate or
a lost one does no harm. Times are in seconds since 1970. The leader writes a tenure within 10 s of
a pod's start and of its end, on the hour, and when it takes over. A standby adds those that the
topic lacks, and of two ends the earlier counts. An end without cards may come again with them.
A pod gets one more when its card fails or is repaired: a new `share` counts from that `until` on.
Time that no `Watched` span covers is unknown, and its pods may be added at any later time.

`gpubus accounts import` stores a backup's records inside `Imported` ones. They count only for time
that the servers' own records do not cover.
"""

from typing import Annotated, Literal

from msgspec import UNSET, Meta, Raw, Struct, UnsetType

KEY = "cluster"
"""The key of every record, so that all are in one partition and one order."""
CLOSING_EVERY_S = 3600

Seconds = Annotated[float, Meta(ge=0, le=1e11)]


class HeldGpu(Struct, frozen=True, omit_defaults=True, gc=False):
    model: str
    """Empty if the kubelet chose among cards of several models, and has not said which."""
    share: Annotated[float, Meta(ge=0, le=1e6)]
    """The pod's part of the card's memory, or 1 if it has the card to itself. It is billed as it
    was stored: older records have the part of the compute where that was more. It is 0 while the
    card needs a repair."""
    index: int | None = None
    """Absent if it is not known which card this is."""
    counts: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    """What it counts in its team's use, in cards, if that is not `share`. Older records lack it."""


class Owner(Struct, frozen=True, omit_defaults=True, gc=False):
    """Whose a pod has been since its last tenure."""

    team: tuple[str, ...] = ()
    """From the root down. An elastic quota is `namespace/name`. A namespace in no team has none,
    or `namespace:NAME` while a team has its name."""
    user: str = ""
    job: str = ""
    """Its gang's name, or else its workload, such as `Job/train`."""
    queue: str = ""
    """The queue of KAI's that it names, whether or not that exists."""


class Tenure(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """One pod's hold on its GPUs, from its start until some time."""

    uid: str
    pod: str
    """`namespace/name`."""
    node: str
    start: Seconds
    until: Seconds
    ended: bool = False
    gpus: tuple[HeldGpu, ...] = ()
    """Empty if the server did not know the cards."""
    labels: dict[str, str] | None = None
    measured_s: Seconds = 0.0
    """For how long its load was known."""
    used_gpu_s: Seconds = 0.0
    """Its load over that time. A card at 50% for a minute gives 30."""
    idle_s: Seconds = 0.0
    """The part of that time in which it had no load at all."""
    streak_s: Seconds | None = None
    """How long it had been idle at its last sample. Absent if its load was unknown."""
    peak_mib: Annotated[int, Meta(ge=0, lt=2**31)] | None = None
    watched_s: Seconds = 0.0
    """For how long its memory was known."""
    sampled_at: Seconds | None = None
    owner: Owner | None = None
    """Absent in older records."""
    guaranteed_s: Seconds = 0.0
    """Its time within its team's guarantee. A minute in a team that uses twice its guarantee gives
    30. If an earlier tenure has it and this one does not, the writer did not know it."""
    waited_s: Seconds = 0.0
    """How long it waited before its start. Absent unless that was over ten minutes."""


class Watched(Struct, frozen=True, gc=False):
    """Every start and end of this span is in this record or an earlier one."""

    since: Seconds
    until: Seconds
    closing: bool = False
    """Every pod that ran at the span's end has been listed as of then, too."""
    label_keys: tuple[str, ...] = ()
    """The labels that were being recorded."""
    owners: bool = False
    """Owners and guaranteed time were being recorded."""


class Imported(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A piece of one import. An import counts once its last piece, which has `spans`, is stored."""

    id: Annotated[str, Meta(pattern=r"^[0-9a-f]{32}$")]
    until: Seconds = 0.0
    """The latest time that this piece speaks of."""
    records: tuple[Raw, ...] = ()
    """Each is an `AccountRecord`. They are in their first order."""
    spans: tuple[tuple[Seconds, Seconds], ...] | None = None
    """All that the import's `Watched` spans cover."""


class AccountRecord(Struct, frozen=True, kw_only=True):
    imported: Imported | UnsetType = UNSET
    """It comes first in the text, and a record that has it has no tenures of its own."""
    version: Literal[1] = 1
    tenures: tuple[Tenure, ...] = ()
    watched: Watched | None = None

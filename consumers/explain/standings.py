"""What `/v1/quotas` returns. A public format: see docs/api.md.

The command reads it, so it imports nothing of the server.
"""

from msgspec import Struct, field


class QuotaLimit(Struct, kw_only=True):
    unit: str
    """`memory_mib`, `cores`, `devices`, or a MIG profile."""
    min: int | None
    max: int | None
    used: int
    """Booked, or promised to a pod that is being placed."""
    borrowed: int
    lent: int
    """Its part of what others borrow, in proportion to the guarantee that it does not use."""


class Cards(Struct, kw_only=True):
    """A team's figures in cards, with those of its children and with any open window applied."""

    guarantee: float | None = None
    """A Queue's `-1` is a billion."""
    limit: float | None = None
    used: float | None = None
    """None where gpubus does not enforce it, or where it would show a tenant another team's."""
    share: float | None = None
    """It is never more than the team uses and waits for. None if there is no Team or Queue."""
    borrowed: float | None = None
    """What its guarantee does not cover. None for an elastic quota, which has it in `limits`."""


class TeamWindow(Struct, kw_only=True):
    open: bool
    since: str = field(name="from")
    until: str
    guarantee: dict[str, float]


class QuotaItem(Struct, kw_only=True):
    namespace: str
    """Empty for a Team or a Queue."""
    name: str
    kind: str
    """That of its object, or `Namespace` for one that is in no team."""
    api_version: str
    namespaces: list[str]
    """Those whose pods it counts. For a Queue, those that have pods in it now."""
    limits: list[QuotaLimit]
    """Of an elastic quota or a ResourceQuota."""
    waiting_pods: int
    stopped_pods: int
    """Those of the waiting pods that a quota stops."""
    blocked_pods: int
    """Those that are owed quota, which a disruption budget keeps them from taking back."""
    problems: list[str]
    enforced: bool = True
    """False for a Queue that KAI itself serves."""
    parent: str = ""
    """The name of the team, of the same kind, under which it is enforced."""
    depth: int = 0
    weight: float | None = None
    cards: Cards | None = None
    """Of all models together. None for what is no team, such as a ResourceQuota."""
    models: dict[str, Cards] = {}
    """By each key of its guarantee and its limit, other than `*`."""
    recent_use: float | None = None
    """The mean of the cards that it has held, with a half-life of one day."""
    window: TeamWindow | None = None
    """The one that is open, or else the next."""

    @property
    def only_a_team(self) -> bool:
        """It counts cards, and has no `limits`."""
        return self.kind in ("Team", "Queue", "Namespace")

    @property
    def key(self) -> str:
        return self.name if self.only_a_team else f"{self.namespace}/{self.name}"


class Standings(Struct):
    items: list[QuotaItem]
    """The quotas by name, then each tree from its root down, then the namespaces in no team."""
    notes: list[str] = []
    """Sentences on the budgets in the cluster that gpubus does not enforce."""

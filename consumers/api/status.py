"""`GET /v1/status`: what only the server can tell `gpubus doctor`. See docs/api.md."""

from msgspec import Struct

from consumers.api.backup import LostSpan
from consumers.state.quotas import Quotas
from pipeline.quotas import KAI_QUEUE, NAMESPACE
from pipeline.slices import sliced

_NAMED, _EACH = 100, 20


class Status(Struct, kw_only=True):
    waiting_for: list[str]
    """What has yet to be read before the server is ready."""
    checks_callers: bool
    namespace: str | None
    """Of the leader's Lease. None if there is no election."""
    has_leader: bool
    bind_deadline_seconds: float
    bus_blind_seconds: float
    topic_problem: str | None
    certificate_seconds_left: dict[str, float]
    accounts_problem: str | None = None
    """Why the accounts are not stored, or not for as long as they should be."""
    lost_accounts: list[LostSpan] = []
    """Time whose records were stored once, and are gone."""
    witness_problem: str | None = None
    """Why such a loss would not be noticed."""
    starved_nodes: list[str] = []
    """Where pods without GPUs leave free cards no CPU, unless `--steer-plain-pods` is on."""
    quota_problems: dict[str, str] = {}
    """What is not enforced as it is written, a problem a line. It names no more than 100 objects,
    each as `namespace/name`, `Team/name` or `Queue/name`."""
    team_notes: list[str] = []
    """Sentences on the budgets that gpubus does not enforce at all, such as Volcano's."""
    teamless_namespaces: list[str] = []
    """Where there are guarantees, those that use GPUs and are in no team."""


async def quota_problems(quotas: Quotas) -> dict[str, str]:
    """An overdrawn cluster troubles every root, so those with a mistake of their own go first."""
    troubled = [
        (account, problems)
        async for account in sliced(list(quotas.accounts))
        if not (quotas.kai_runs and account.quota.kind == KAI_QUEUE)
        and (problems := quotas.problems(account))
    ]
    found: dict[str, list[str]] = {}
    for account, problems in sorted(troubled, key=lambda each: not each[0].problems)[:_NAMED]:
        quota = account.quota
        name = f"{quota.kind.kind}/{quota.name}" if quota.in_tree else quota.key
        found.setdefault(name, []).extend(" ".join(text.split()) for text in problems[:_EACH])
    return {name: "\n".join(problems) for name, problems in found.items()}


async def teamless_namespaces(quotas: Quotas) -> list[str]:
    payers = sliced(list(quotas.costs) if quotas.forest.guarantees else ())
    return sorted({p.namespace async for p in payers if quotas.team(p).quota.kind == NAMESPACE})

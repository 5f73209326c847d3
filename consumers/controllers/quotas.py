"""Watches the quotas, and writes down their status, nos's label and what cannot be enforced.

All of that is output only. Nothing that decides reads it back, since a tenant can edit a label.
"""

import logging
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from http import HTTPStatus
from itertools import islice

from consumers.controllers.quota_status import in_one_text, ours_in, shown_problems, status_patch
from consumers.controllers.rounds import rounds
from consumers.state.cards import exceeds, less
from consumers.state.teams import Account
from consumers.state.view import View
from pipeline.kube.client import ApiError, KubeClient, pod_path
from pipeline.kube.pods import record_event
from pipeline.kube.watch import Callbacks, Watcher
from pipeline.quotas import (
    KAI_QUEUE,
    MEMORY,
    NOS_COMPOSITE,
    NOS_QUOTA,
    QUOTA_KINDS,
    TREE_KINDS,
    Quota,
    QuotaKind,
    QuotaObject,
)
from pipeline.slices import sliced
from pipeline.tasks import Loop, Outage

log = logging.getLogger(__name__)

CAPACITY_LABEL = "nos.nebuly.com/capacity"
_PERIOD_S = 1.0
_WRITES_A_PERIOD = 10
_LOOKS_A_PERIOD = 100

_Name = tuple[QuotaKind, str]
_Write = Callable[[], Awaitable[object]]


class QuotaController:
    """Every server runs its `watchers`, and the leader `run`."""

    def __init__(self, view: View, client: KubeClient) -> None:
        self._view = view
        self._client = client
        self._objects: dict[_Name, QuotaObject] = {}
        """Those that we count for, or once did."""
        self._due: dict[_Name, None] = {}
        self._urgent: dict[_Name, None] = {}
        """Those whose problems have changed. They go before all figures."""
        self._told: dict[_Name, tuple[str, str]] = {}
        self._editions: tuple[int, int] | None = None
        self._outage = Outage(log, "writing the quotas' status")

    def watchers(self) -> dict[str, Loop]:
        loops: dict[str, Loop] = {}
        for kind in QUOTA_KINDS:
            self._view.await_list(kind.resource)
            seen = partial(self.seen, kind)
            sink = Callbacks[QuotaObject](
                seen, partial(seen, gone=True), partial(self.listed, kind)
            )
            watcher = Watcher(self._client, kind.path(), QuotaObject, sink, optional=True)
            if kind in TREE_KINDS:
                watcher.forbidden = partial(self._forbidden, kind)
            loops[kind.resource] = watcher.run
        return loops

    def seen(self, kind: QuotaKind, item: QuotaObject, *, gone: bool = False) -> None:
        name = kind, kind.key(item.metadata.namespace, item.metadata.name)
        self._view.quota_seen(kind, item, gone=gone)
        if not gone and (name in self._view.quotas.objects or ours_in(kind, item)):
            self._objects[name], self._due[name] = item, None
        else:
            for kept in (self._objects, self._due, self._urgent, self._told):
                kept.pop(name, None)

    def listed(self, kind: QuotaKind, uids: set[str], started_at: float) -> None:
        for (each, _), item in list(self._objects.items()):
            if each == kind and item.metadata.uid not in uids:
                self.seen(kind, item, gone=True)
        self._view.quotas_listed(kind, uids)
        self._view.peers.forbidden.discard(kind)

    def _forbidden(self, kind: QuotaKind) -> None:
        """A role that was written before there were teams must not stop all scheduling."""
        self._view.peers.forbidden.add(kind)
        self._view.listed(kind.resource)

    async def run(self) -> None:
        self._editions = None
        async for _ in rounds(self._view, _PERIOD_S):
            await self.step()

    async def step(self) -> None:
        """A few writes. A quota that needs more goes to the back of the line."""
        await self._line_up()
        left = _WRITES_A_PERIOD
        for name in list(islice(self._urgent | self._due, _LOOKS_A_PERIOD)):
            self._urgent.pop(name, None)
            self._due.pop(name, None)
            for write in list(islice(self._writes(name), left)):
                left -= 1
                try:
                    await write()
                    self._outage.over()
                except ApiError as error:
                    if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                        self._outage.failed(f"{name[1]}: {error}")
                        self._due[name] = None
            if not left:
                self._due[name] = None
                return

    async def _line_up(self) -> None:
        quotas = self._view.quotas
        if self._editions != (editions := (quotas.edition, quotas.fleet_edition)):
            self._editions = editions
            self._due |= dict.fromkeys(self._objects)
            async for name in sliced(list(self._objects)):
                if self._has_news(name):
                    self._urgent[name] = None
        touched, quotas.touched = quotas.touched, set()
        names = ((account.quota.kind, account.quota.key) for account in touched)
        self._due |= {name: None for name in names if name in self._objects}

    def _writable(self, name: _Name) -> QuotaObject | None:
        """While KAI runs, its queues' status is KAI's."""
        theirs = name[0] == KAI_QUEUE and self._view.quotas.kai_runs
        return None if theirs else self._objects.get(name)

    def _problems(self, name: _Name) -> str:
        account = self._view.quotas.account(*name)
        discreet = name[0] not in TREE_KINDS  # Tenants read the events of their own quotas.
        problems = self._view.quotas.problems(account, discreet=discreet) if account else []
        return in_one_text(problems)

    def _has_news(self, name: _Name) -> bool:
        if (item := self._writable(name)) is None:
            return False
        if not (problems := self._problems(name)):
            self._told.pop(name, None)
        elif self._told.get(name) != (item.metadata.uid, problems):
            return True
        return name[0] in TREE_KINDS and problems != shown_problems(item)

    def _writes(self, name: _Name) -> Iterator[_Write]:
        if (item := self._writable(name)) is None:
            return
        kind, where, account = name[0], item.metadata, self._view.quotas.account(*name)
        problems = self._problems(name)
        if patch := status_patch(kind, item, account, problems):
            path = f"{kind.path(where.namespace)}/{where.name}/status"
            yield partial(self._client.call, "PATCH", path, patch)
        if account and problems and self._told.get(name) != (where.uid, problems):
            yield partial(self._tell, account.quota, problems)
        if account and kind in (NOS_QUOTA, NOS_COMPOSITE):
            yield from self._labels(account)

    async def _tell(self, quota: Quota, problems: str) -> None:
        about = {"apiVersion": quota.kind.api_version, "kind": quota.kind.kind}
        about |= {"namespace": quota.namespace, "name": quota.name, "uid": quota.uid}
        await record_event(self._client, about, "Warning", "QuotaNotEnforced", problems[:1000])
        log.warning("%s %s: %s", quota.kind.kind, quota.key, problems)
        self._told[quota.kind, quota.key] = quota.uid, problems

    def _labels(self, account: Account) -> Iterator[_Write]:
        """As nos does: the oldest pods are within the guarantee, for as far as it goes."""
        view, left, over = self._view, account.min, False
        payers = (payer for payer in view.quotas.costs if payer.namespace in account.namespaces)
        costs = {uid: cost for payer in payers for uid, cost in view.quotas.costs[payer].items()}
        pods = [pod for pod in map(view.pods.get, costs) if pod and pod.node]
        for pod in sorted(pods, key=lambda p: (p.created, p.priority, costs[p.uid][MEMORY], p.key)):
            over = over or exceeds(costs[pod.uid], left)
            left, label = less(left, costs[pod.uid]), "over-quota" if over else "in-quota"
            if (pod.labels or {}).get(CAPACITY_LABEL) != label and not pod.terminating:
                patch = {"metadata": {"uid": pod.uid, "labels": {CAPACITY_LABEL: label}}}
                yield partial(self._client.call, "PATCH", pod_path(pod.namespace, pod.name), patch)

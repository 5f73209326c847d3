"""Watches the quotas, and writes down their use, nos's label and what cannot be enforced.

All of that is output only. Nothing that decides reads it back, since a tenant can edit a label.
"""

import logging
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from http import HTTPStatus
from itertools import islice

from consumers.controllers.rounds import rounds
from consumers.state.cards import exceeds, less
from consumers.state.teams import Account
from consumers.state.view import View
from pipeline.kube.client import ApiError, KubeClient, pod_path
from pipeline.kube.pods import record_event
from pipeline.kube.watch import Callbacks, Watcher
from pipeline.quantity import parse_quantity
from pipeline.quotas import (
    MEMORY,
    NOS_COMPOSITE,
    NOS_QUOTA,
    QUOTA_KINDS,
    RESOURCE_QUOTA,
    QuotaKind,
    QuotaObject,
    key_of,
)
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
        self._told: dict[_Name, tuple[str, list[str]]] = {}
        self._edition = -1
        self._outage = Outage(log, "writing the quotas' use")

    def watchers(self) -> dict[str, Loop]:
        loops: dict[str, Loop] = {}
        for kind in QUOTA_KINDS:
            self._view.await_list(kind.resource)
            seen = partial(self.seen, kind)
            sink = Callbacks[QuotaObject](
                seen, partial(seen, gone=True), partial(self.listed, kind)
            )
            watcher = Watcher(self._client, kind.path(), QuotaObject, sink, optional=True)
            loops[kind.resource] = watcher.run
        return loops

    def seen(self, kind: QuotaKind, item: QuotaObject, *, gone: bool = False) -> None:
        name = kind, kind.key(item.metadata.namespace, item.metadata.name)
        self._view.quota_seen(kind, item, gone=gone)
        if not gone and (name in self._view.quotas.objects or _ours_in(kind, item)):
            self._objects[name], self._due[name] = item, None
        else:
            for kept in (self._objects, self._due, self._told):
                kept.pop(name, None)

    def listed(self, kind: QuotaKind, uids: set[str], started_at: float) -> None:
        for (each, _), item in list(self._objects.items()):
            if each == kind and item.metadata.uid not in uids:
                self.seen(kind, item, gone=True)
        self._view.quotas_listed(kind, uids)

    async def run(self) -> None:
        self._edition = -1
        async for _ in rounds(self._view, _PERIOD_S):
            await self.step()

    async def step(self) -> None:
        """A few writes. A quota that needs more goes to the back of the line."""
        quotas, left = self._view.quotas, _WRITES_A_PERIOD
        if self._edition != quotas.edition:
            self._edition = quotas.edition
            self._due |= dict.fromkeys(self._objects)
        touched, quotas.touched = quotas.touched, set()
        self._due |= {(a.quota.kind, a.quota.key): None for a in touched}
        for name in list(islice(self._due, _LOOKS_A_PERIOD)):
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

    def _writes(self, name: _Name) -> Iterator[_Write]:
        if (item := self._objects.get(name)) is None:
            return
        kind, where, account = name[0], item.metadata, self._view.quotas.account(*name)
        if account and account.problems and self._told.get(name) != (where.uid, account.problems):
            yield partial(self._tell, name, account)
        if used := _corrections(kind, item, account):
            patch = {"metadata": {"uid": where.uid}, "status": {"used": used}}
            path = f"{kind.path(where.namespace)}/{where.name}/status"
            yield partial(self._client.call, "PATCH", path, patch)
        if account and kind in (NOS_QUOTA, NOS_COMPOSITE):
            yield from self._labels(account)

    async def _tell(self, name: _Name, account: Account) -> None:
        quota, text = account.quota, ". ".join(account.problems)[:1000]
        about = {"apiVersion": quota.kind.api_version, "kind": quota.kind.kind}
        about |= {"namespace": quota.namespace, "name": quota.name, "uid": quota.uid}
        await record_event(self._client, about, "Warning", "QuotaNotEnforced", text)
        log.warning("%s %s: %s", quota.kind.kind, quota.key, text)
        self._told[name] = quota.uid, account.problems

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


def _ours_in(kind: QuotaKind, item: QuotaObject) -> list[str]:
    """The keys of its `status.used` that only gpubus would write."""
    prefix = "limits." if kind == RESOURCE_QUOTA else ""
    return [key for key in item.used if key.startswith(prefix) and key_of(key[len(prefix) :])]


def _corrections(
    kind: QuotaKind, item: QuotaObject, account: Account | None
) -> dict[str, str | None]:
    """A figure that we no longer keep is removed, as it would otherwise stay for ever."""
    keys = account.quota.keys if account and account.namespaces else {}
    found: dict[str, str | None] = {key: None for key in _ours_in(kind, item) if key not in keys}
    for written, key in keys.items():
        assert account is not None
        text = key.write(account.used.get(key.unit, 0))
        try:
            same = parse_quantity(str(item.used.get(written))).value == parse_quantity(text).value
        except ValueError:
            same = False
        if not same:
            found[written] = text
    return found

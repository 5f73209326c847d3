"""The Lease that names the leader. Only this process's own monotonic clock times it."""

import asyncio
import contextlib
import logging
import math
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from http import HTTPStatus

from msgspec import Struct, field
from msgspec.structs import replace

from pipeline.events import MalformedError, decode
from pipeline.kube.client import ApiError, KubeClient
from pipeline.kube.objects import KubeStruct, Metadata
from pipeline.kube.times import micro_timestamp
from pipeline.tasks import Outage

log = logging.getLogger(__name__)

LEASE_NAME = "gpubus"
URL_ANNOTATION = "gpubus.io/url"
_BLIND_ANNOTATION = "gpubus.io/blind"
"""Present while the holder cannot read the bus."""
_POLL_S = 0.5
_RENEW_S = 1.0
_CALL_S = 3.0
_RELEASED_S = 1
"""The duration of a Lease that its holder gave up. One that someone else blanked must run out."""


@dataclass(frozen=True, kw_only=True)
class ElectionSettings:
    namespace: str
    advertise_host: str
    lease_s: int = 15


class LeaseSpec(KubeStruct):
    holder_identity: str = ""
    lease_duration_seconds: int = 0
    acquire_time: str | None = None
    renew_time: str | None = None
    lease_transitions: int = 0


class LeaseObject(Struct):
    metadata: Metadata
    spec: LeaseSpec = field(default_factory=LeaseSpec)


def leases_path(namespace: str) -> str:
    return f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"


class Lease:
    def __init__(
        self,
        client: KubeClient,
        settings: ElectionSettings,
        url: str,
        reads_bus: Callable[[], bool],
    ) -> None:
        """`url` is where the other servers reach this one, which must be listening there."""
        self._client = client
        self._settings = settings
        self._url = url
        self._reads_bus = reads_bus
        # No two live processes listen on one address, so a namesake holder is our dead forerunner.
        self.identity = f"{socket.gethostname()}_{url.partition('//')[2]}"
        self._path = leases_path(settings.namespace)
        self._stored: LeaseObject | None = None
        self._spec = LeaseSpec()
        """The last that was seen. It outlasts a deleted Lease, whose holder may not know yet."""
        self._changed_at = -math.inf
        self.held_until = -math.inf
        """No other server takes the Lease before this."""
        self.alone_from = -math.inf
        """By then a holder whose Lease was deleted before we ever saw it has found that out."""
        self._outage = Outage(log, f"keeping the Lease {settings.namespace}/{LEASE_NAME}")

    @property
    def leader_url(self) -> str | None:
        """Where the holder is, if that is another server."""
        return self._of_leader().get(URL_ANNOTATION)

    def leader_reads_bus(self) -> bool:
        """Whether another server holds it, and can read the bus."""
        return self.leader_url is not None and _BLIND_ANNOTATION not in self._of_leader()

    def _of_leader(self) -> dict[str, str]:
        if self._stored is None or not self._spec.holder_identity or not self._taken():
            return {}
        return self._stored.metadata.annotations or {}

    async def follow(self) -> None:
        """Know who leads, without standing for election."""
        while True:
            with self._noting_failure():
                await self._read()
            await asyncio.sleep(_POLL_S)

    async def acquire(self) -> None:
        while True:
            with self._noting_failure():
                await self._read()
                unheard_of = self._stored is None and self._spec == LeaseSpec()
                if not self._taken() and await self._write(self.identity):
                    self.alone_from = time.monotonic() + 2 * _RENEW_S * unheard_of
                    return
            await asyncio.sleep(_POLL_S)

    async def keep(self) -> None:
        """Renew it. Returns once it is lost, or may be."""
        while (left := self.held_until - time.monotonic()) > 0:
            with contextlib.suppress(TimeoutError), self._noting_failure():
                async with asyncio.timeout(left):
                    await asyncio.sleep(_RENEW_S)
                    # A conflict may be with a renewal of our own, whose reply was lost.
                    if not await self._write(self.identity):
                        await self._read()
                        if self._spec.holder_identity != self.identity:
                            break
        self.held_until = -math.inf

    async def release(self) -> None:
        """Let a standby take over at once."""
        self.held_until = -math.inf
        with self._noting_failure():
            for _ in range(2):  # A renewal that was cancelled may yet land in between.
                await self._read()
                if self._spec.holder_identity != self.identity or await self._write(""):
                    return

    def _taken(self) -> bool:
        holder, duration_s = self._spec.holder_identity, self._spec.lease_duration_seconds
        released = not holder and duration_s <= _RELEASED_S
        expired = time.monotonic() - self._changed_at > duration_s
        return not (released or expired or holder == self.identity)

    async def _read(self) -> None:
        try:
            self._note(await self._call("GET", f"/{LEASE_NAME}"))
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            self._stored = None

    async def _write(self, holder: str) -> bool:
        """False if the Lease is no longer as it was last read."""
        sent_at, stamp = time.monotonic(), micro_timestamp()
        spec = replace(
            self._spec,
            holder_identity=holder,
            lease_duration_seconds=self._settings.lease_s if holder else _RELEASED_S,
            renew_time=stamp,
        )
        if holder not in ("", self._spec.holder_identity):
            spec = replace(spec, acquire_time=stamp, lease_transitions=spec.lease_transitions + 1)
        blind = {} if self._reads_bus() else {_BLIND_ANNOTATION: "true"}
        metadata = {"name": LEASE_NAME, "annotations": {URL_ANNOTATION: self._url, **blind}}
        method, path = "POST", ""
        if self._stored:
            method, path = "PUT", f"/{LEASE_NAME}"
            metadata["uid"] = self._stored.metadata.uid
            metadata["resourceVersion"] = self._stored.metadata.resource_version
        try:
            self._note(await self._call(method, path, {"metadata": metadata, "spec": spec}))
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise
            return False
        if holder:
            self.held_until = sent_at + self._settings.lease_s
        return True

    async def _call(self, method: str, path: str, body: object = None) -> LeaseObject:
        reply = await self._client.call(method, self._path + path, body, timeout_s=_CALL_S)
        return decode(reply, LeaseObject)

    def _note(self, lease: LeaseObject) -> None:
        if lease.spec != self._spec:
            self._changed_at = time.monotonic()
        self._stored, self._spec = lease, lease.spec

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except (ApiError, MalformedError) as error:
            self._outage.failed(str(error))
        else:
            self._outage.over()

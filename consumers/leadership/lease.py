"""The Lease that names the leader. Only this process's own monotonic clock times it."""

import asyncio
import contextlib
import logging
import math
import socket
import time
from collections.abc import Callable, Iterator
from http import HTTPStatus
from pathlib import Path
from urllib.parse import urlsplit

from msgspec import Struct, field
from msgspec.structs import replace

from consumers.leadership.home import CALL_S, LEASE_NAME, find_namespace, leases_path, point_to
from consumers.leadership.settings import DEFAULT_NAMESPACE, ElectionSettings
from consumers.security.local import is_loopback
from pipeline.events import MalformedError, decode
from pipeline.kube.client import ApiError, KubeClient
from pipeline.kube.objects import KubeStruct, Metadata
from pipeline.kube.times import micro_timestamp
from pipeline.tasks import Outage

log = logging.getLogger(__name__)

URL_ANNOTATION = "gpubus.io/url"
_BLIND_ANNOTATION = "gpubus.io/blind"
"""Present while the holder cannot read the bus."""
UNGATES_ANNOTATION = "gpubus.io/ungates"
"""Present while the holder is of a release that removes the queue's scheduling gate."""
_POLL_S = 0.5
_RENEW_S = 1.0
_RELEASED_S = 1
"""The duration of a Lease that its holder gave up. One that someone else blanked must run out."""


class LeaseSpec(KubeStruct):
    holder_identity: str = ""
    lease_duration_seconds: int = 0
    acquire_time: str | None = None
    renew_time: str | None = None
    lease_transitions: int = 0


class LeaseObject(Struct):
    metadata: Metadata
    spec: LeaseSpec = field(default_factory=LeaseSpec)


def _network(url: str) -> str:
    """The host name, and for a loopback URL also the ids of the boot and the network namespace."""
    name = socket.gethostname()
    if is_loopback(urlsplit(url).hostname):
        with contextlib.suppress(OSError):
            boot = Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
            return f"{name}-{boot}-{Path('/proc/self/ns/net').stat().st_ino}"
    return name


class Lease:
    def __init__(
        self,
        client: KubeClient,
        settings: ElectionSettings,
        url: str,
        lease_s: int,
        reads_bus: Callable[[], bool],
    ) -> None:
        """`url` is where the other servers reach this one, which must be listening there."""
        self._client = client
        self._settings = settings
        self._url = url
        self._lease_s = lease_s
        self._reads_bus = reads_bus
        # No two live processes listen on one address, so a holder with our identity is dead.
        self.identity = f"{_network(url)}_{url.partition('//')[2]}"
        self._namespace = settings.namespace
        self._stored: LeaseObject | None = None
        self._spec = LeaseSpec()
        """The last spec seen. It outlasts a deleted Lease, whose holder may not know yet."""
        self._changed_at = -math.inf
        self.held_until = -math.inf
        """No other server takes the Lease before this."""
        self._alone_from: float | None = None
        """If there was no Lease at first: when any holder of a deleted one will have noticed."""
        self._outage = Outage(log, f"keeping the Lease {LEASE_NAME}")

    @property
    def leader_url(self) -> str | None:
        """Where the holder is, if that is another server."""
        return self._of_leader().get(URL_ANNOTATION)

    def leader_reads_bus(self) -> bool:
        """Whether another server holds it, and can read the bus."""
        return self.leader_url is not None and _BLIND_ANNOTATION not in self._of_leader()

    @property
    def holder_ungates(self) -> bool:
        """Of the last holder that was seen, which may be this server."""
        notes = self._stored and self._stored.metadata.annotations
        return UNGATES_ANNOTATION in (notes or {})

    async def next_leader_ungates(self) -> bool:
        """Waits until another server renews the Lease, so a dead holder does not count."""
        since = time.monotonic()
        while self._changed_at < since or self.leader_url is None:
            await asyncio.sleep(_POLL_S / 5)
            with self._noting_failure():
                await self._read()
        return self.holder_ungates

    async def renewed_by_leader(self) -> None:
        """Returns at the next sign of life from a leader that can read the bus."""
        since = time.monotonic()
        while self._changed_at < since or not self.leader_reads_bus():
            await asyncio.sleep(_POLL_S / 5)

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
                if not self._taken() and await self._write(self.identity):
                    return
            await asyncio.sleep(_POLL_S)

    async def until_alone(self) -> None:
        """Point servers without --namespace to our Lease, and wait for any other leader to stop."""
        with contextlib.suppress(ApiError, MalformedError):  # We may lack the right.
            named = self._settings.namespace != DEFAULT_NAMESPACE
            if named and (theirs := await find_namespace(self._client)) != self._namespace:
                await point_to(self._client, self._namespace)
                if (
                    await self._call("GET", f"/{LEASE_NAME}", namespace=theirs)
                ).spec.holder_identity:
                    await asyncio.sleep(2 * _RENEW_S)
        await asyncio.sleep(max(0, (self._alone_from or 0) - time.monotonic()))

    async def keep(self) -> None:
        """Renew it. Returns once it is lost, or may be."""
        while (left := self.held_until - time.monotonic()) > 0:
            with contextlib.suppress(TimeoutError), self._noting_failure():
                async with asyncio.timeout(left):
                    await asyncio.sleep(_RENEW_S)
                    if await self._moved():
                        break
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

    async def _moved(self) -> bool:
        if self._settings.namespace != DEFAULT_NAMESPACE:
            return False
        if (home := await find_namespace(self._client)) == self._namespace:
            return False
        log.info("joining the election in the namespace %s", home)
        self._namespace, self._stored, self._spec, self._alone_from = home, None, LeaseSpec(), None
        return True

    async def _read(self) -> None:
        await self._moved()
        try:
            self._note(await self._call("GET", f"/{LEASE_NAME}"))
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            self._stored = None
            if self._alone_from is None and self._spec == LeaseSpec():
                self._alone_from = time.monotonic() + 2 * _RENEW_S

    async def _write(self, holder: str) -> bool:
        """False if the Lease is no longer as it was last read."""
        sent_at, stamp = time.monotonic(), micro_timestamp()
        spec = replace(
            self._spec,
            holder_identity=holder,
            lease_duration_seconds=self._lease_s if holder else _RELEASED_S,
            renew_time=stamp,
        )
        if holder not in ("", self._spec.holder_identity):
            spec = replace(spec, acquire_time=stamp, lease_transitions=spec.lease_transitions + 1)
        blind = {} if self._reads_bus() else {_BLIND_ANNOTATION: "true"}
        notes = {URL_ANNOTATION: self._url, UNGATES_ANNOTATION: "true", **blind}
        metadata = {"name": LEASE_NAME, "annotations": notes}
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
            self.held_until = sent_at + self._lease_s
        return True

    async def _call(
        self, method: str, path: str, body: object = None, *, namespace: str | None = None
    ) -> LeaseObject:
        path = leases_path(namespace or self._namespace) + path
        reply = await self._client.call(method, path, body, timeout_s=CALL_S)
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
            refused = isinstance(error, ApiError) and error.status in (403, 404)
            cure = f"; allow it in {self._namespace}, or give every server another --namespace"
            self._outage.failed(f"{error}{cure if refused else ''}")
        else:
            self._outage.over()

"""Where the server's certificates come from: files that someone else renews, or our Secret."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple

from msgspec import Raw, Struct

from consumers.security.authority import Data, client_data, server_data
from pipeline.errors import UsageError
from pipeline.events import decode
from pipeline.kube.client import ApiError, KubeClient, read_object
from pipeline.kube.failures import ignoring

_TRIES = 5


class Pems(NamedTuple):
    cert: bytes
    key: bytes
    authority: bytes | None


@dataclass(frozen=True)
class FileSource:
    cert_file: Path
    key_file: Path
    ca_file: Path | None = None

    async def read(self, _: KubeClient) -> Pems:
        return Pems(
            _read("--tls-cert-file", self.cert_file),
            _read("--tls-key-file", self.key_file),
            _read("--tls-ca-file", self.ca_file) if self.ca_file else None,
        )


def _read(flag: str, path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UsageError(
            f"{flag}: cannot read {path} ({error.strerror}); give a PEM file"
        ) from error


class _Secret(Struct):
    data: dict[str, bytes] | None = None


@dataclass(frozen=True)
class SecretSource:
    namespace: str
    name: str
    hosts: Sequence[str]
    scheduler_name: str

    async def read(self, client: KubeClient) -> Pems:
        """Create or renew whatever is due. The scheduler's pair goes in a Secret of its own."""
        now = datetime.now(UTC)
        reconcile = partial(reconcile_secret, client, self.namespace)
        own = await reconcile(self.name, lambda old: server_data(old, self.hosts, now))
        await reconcile(
            f"{self.name}-scheduler", lambda old: client_data(old, own, self.scheduler_name, now)
        )
        return Pems(own["tls.crt"], own["tls.key"], own["ca.crt"])


async def reconcile_secret(
    client: KubeClient, namespace: str, name: str, wanted: Callable[[Data], Data]
) -> Data:
    """Every write is conditional, so of two servers one wins and the other reads its work."""
    secrets = f"/api/v1/namespaces/{namespace}/secrets"
    for _ in range(_TRIES):
        body = await read_object(client, f"{secrets}/{name}", Raw)
        old = (decode(body, _Secret).data or {}) if body else {}
        try:
            if (new := wanted(old)) == old:
                return old
        except UsageError as error:
            raise UsageError(f"the Secret {namespace}/{name}: {error}") from error
        with ignoring(HTTPStatus.CONFLICT):
            if body:
                secret = decode(body, dict[str, object]) | {"data": new}
                await client.call("PUT", f"{secrets}/{name}", secret)
            else:
                await client.call("POST", secrets, {"metadata": {"name": name}, "data": new})
            return new
    raise ApiError(f"something keeps changing the Secret {namespace}/{name}")

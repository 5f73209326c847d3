"""Keeps the server's TLS current, with no restart, and the webhook's bundle with it."""

import asyncio
import logging
import os
import ssl
from dataclasses import dataclass
from http import HTTPStatus

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from consumers.metrics import Metrics
from consumers.security.authority import alternative_names
from consumers.security.sources import FileSource, Pems, SecretSource
from pipeline.errors import UsageError, describe
from pipeline.events import MalformedError
from pipeline.kube.client import ApiError, KubeClient
from pipeline.kube.failures import attempt
from pipeline.kube.webhooks import trust
from pipeline.tasks import Outage

log = logging.getLogger(__name__)

PERIOD_S = 10.0


@dataclass(frozen=True)
class Contexts:
    pems: Pems
    serving: ssl.SSLContext
    calling: ssl.SSLContext
    """The context for a standby's calls to the leader."""
    name: str
    """A host that the certificate names. All servers share it, so they know each other by it."""
    ends: dict[str, float]
    """When the `server` certificate and its `authority` expire, in Unix time."""


class Tls:
    current: Contexts

    def __init__(
        self, source: FileSource | SecretSource, client: KubeClient, metrics: Metrics
    ) -> None:
        self._source = source
        self._client = client
        self._metrics = metrics
        self._reading = Outage(log, "reading the certificates")
        self._publishing = Outage(log, "updating the webhook's caBundle")

    async def start(self) -> ssl.SSLContext:
        """The context to listen with. It waits for the API server, but not for a wrong file."""
        while True:
            try:
                self._use(await self._source.read(self._client))
                break
            except (ApiError, MalformedError) as error:
                self._reading.failed(str(error))
                await asyncio.sleep(1)

        def present(connection: ssl.SSLSocket | ssl.SSLObject, _: str | None, __: object) -> None:
            connection.context = self.current.serving

        listener = _serving(self.current.pems)
        listener.sni_callback = present  # Called for every connection, with a name or without.
        return listener

    async def run(self) -> None:
        while True:
            if authority := self.current.pems.authority:
                with attempt(self._publishing, benign=[HTTPStatus.CONFLICT]):
                    await trust(self._client, authority)
            await asyncio.sleep(PERIOD_S)
            try:
                if (pems := await self._source.read(self._client)) != self.current.pems:
                    self._use(pems)
                    log.info("now serving with a new certificate")
                self._reading.over()
            except (ApiError, MalformedError, UsageError) as error:
                self._reading.failed(f"{error}; the last good ones stay in use")

    def _use(self, pems: Pems) -> None:
        try:
            leaf = x509.load_pem_x509_certificate(pems.cert)
            calling = _load(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), pems)
            ends = {"server": leaf.not_valid_after_utc.timestamp()}
            if pems.authority is not None:
                roots = x509.load_pem_x509_certificates(pems.authority)
                ends["authority"] = max(root.not_valid_after_utc for root in roots).timestamp()
        except (OSError, ValueError) as error:
            raise UsageError(
                f"--tls-cert-file and --tls-key-file: {describe(error)}; give a matching PEM pair "
                "with no password, and only PEM certificates in --tls-ca-file"
            ) from error
        hosts = [str(name.value) for name in alternative_names(leaf)]
        if not hosts:
            raise UsageError("--tls-cert-file: it names no host; add gpubus.<namespace>.svc to it")
        self.current = Contexts(pems, _serving(pems), calling, hosts[0], ends)
        for certificate, end in ends.items():
            self._metrics.certificate_expiry.labels(certificate).set(end)


def _serving(pems: Pems) -> ssl.SSLContext:
    context = _load(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), pems)
    if pems.authority:
        context.verify_mode = ssl.CERT_OPTIONAL  # The API server and readers have none.
    # A resumed session would skip the check against a replaced authority.
    context.options |= ssl.OP_NO_TICKET
    context.num_tickets = 0
    return context


def _load(context: ssl.SSLContext, pems: Pems) -> ssl.SSLContext:
    # OpenSSL wants a path, and the key should not touch a disk.
    with os.fdopen(os.memfd_create("pair"), "wb", buffering=0) as file:
        file.write(pems.cert + b"\n" + pems.key)
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password="")
    if pems.authority is not None:
        roots = x509.load_pem_x509_certificates(pems.authority)
        context.load_verify_locations(cadata=b"".join(r.public_bytes(Encoding.DER) for r in roots))
    return context

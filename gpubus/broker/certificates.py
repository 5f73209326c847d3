"""The broker's own authority, its certificate, and the one with which clients log in."""

import asyncio
import contextlib
import logging
import ssl
from datetime import UTC, datetime
from pathlib import Path

from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from consumers.security.authority import Data, client_data, server_data
from consumers.security.sources import reconcile_secret
from gpubus.broker.pods import ReleasePods
from pipeline.bus.kafka_client import admin_call
from pipeline.bus.settings import KafkaSettings
from pipeline.kube.client import KubeClient

log = logging.getLogger(__name__)

BROKER_SECRET, LOGIN_SECRET = "gpubus-broker-tls", "gpubus-broker-login"
_BROKER_ID = "1"
_KEY_FILES = {
    "listener.name.ssl.ssl.keystore.location": "/etc/gpubus/tls/keystore.pem",
    "listener.name.ssl.ssl.truststore.location": "/etc/gpubus/tls/ca.crt",
}
"""As in the chart. Kafka reads these files again when it is given their paths once more."""


def broker_data(data: Data, host: str, now: datetime) -> Data:
    """Kafka reads a key and its certificate from one file."""
    data = server_data(data, [host], now)
    return {**data, "keystore.pem": data["tls.key"] + data["tls.crt"]}


class Certificates:
    def __init__(self, client: KubeClient, namespace: str, address: str, folder: Path) -> None:
        self._client = client
        self._namespace = namespace
        self._address = address
        self._folder = folder
        self._data: Data = {}
        self.login_issued = False

    @property
    def settings(self) -> KafkaSettings:
        """The operator logs in with the broker's own pair."""
        authority, pair = self._folder / "ca.crt", self._folder / "keystore.pem"
        return KafkaSettings(address=self._address, ca_file=authority, cert_file=pair)

    async def renew(self, *, issue_login: bool = False) -> None:
        """Make or renew what is due. The login is made only when asked for, and then kept up."""
        now, host = datetime.now(UTC), self._address.rpartition(":")[0]
        self._data = await reconcile_secret(
            self._client, self._namespace, BROKER_SECRET, lambda old: broker_data(old, host, now)
        )
        for name in ("ca.crt", "keystore.pem"):
            (self._folder / name).write_bytes(self._data[name])

        def login(old: Data) -> Data:
            wanted = old or issue_login or self.login_issued
            return client_data(old, self._data, "gpubus-client", now) if wanted else old

        if await reconcile_secret(self._client, self._namespace, LOGIN_SECRET, login):
            self.login_issued = True

    async def reload_broker(self) -> None:
        """Have the broker serve the present certificate, once the kubelet has given it that."""
        try:
            served = await self._served()
        except ssl.SSLCertVerificationError as error:
            # Nobody can log in to ask for a reload, as after the authority was replaced.
            log.warning("restarting the broker, whose certificate is not valid: %s", error)
            await ReleasePods(self._client, self._namespace).restart_broker()
            return
        except OSError:  # It is down, and reads its files when it starts.
            return
        if served != ssl.PEM_cert_to_DER_cert(self._data["tls.crt"].decode()):
            log.info("asking the broker to read its renewed certificate")
            change = ConfigResource(ConfigResourceType.BROKER, _BROKER_ID, _KEY_FILES)
            async with admin_call(self.settings, 15) as admin:
                await admin.alter_configs([change])

    async def _served(self) -> bytes:
        host, _, port = self._address.rpartition(":")
        context = self.settings.client_options()["ssl_context"]
        async with asyncio.timeout(10):
            _, writer = await asyncio.open_connection(host, int(port), ssl=context)
        with contextlib.closing(writer):
            certificate: bytes = writer.get_extra_info("ssl_object").getpeercert(binary_form=True)
            return certificate

"""How to reach Kafka."""

import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pipeline.errors import UsageError, describe
from pipeline.tls import trusting
from pipeline.topics import Topic

if TYPE_CHECKING:
    from pipeline.bus.token_file import TokenFile

SaslMechanism = Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"]

_ADDRESS = re.compile(r"(\[[0-9a-fA-F:]+\]|[\w.-]+):(\d{1,5})", re.ASCII)


def _token(path: Path) -> "TokenFile":
    from pipeline.bus.token_file import TokenFile  # Most commands never need aiokafka.

    return TokenFile(path)


@dataclass(frozen=True, kw_only=True)
class KafkaSettings:
    address: str
    """`host:port`, or several joined by commas."""
    topic_prefix: str = "gpubus"
    partitions: int = 4
    replication: int | None = None
    """The replicas of new topics. By default three, or as many brokers as there are."""
    tls: bool = False
    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None
    sasl_mechanism: SaslMechanism | None = None
    sasl_username: str | None = None
    sasl_password: str | None = field(default=None, repr=False)
    sasl_token_file: Path | None = None

    def __post_init__(self) -> None:
        for server in self.servers:
            match = _ADDRESS.fullmatch(server)
            if not match or not 0 < int(match[2]) < 65536:
                raise UsageError(f"--kafka: {server!r} is not an address; write it as host:9092")
        if not re.fullmatch(r"[A-Za-z0-9._-]{1,200}", self.topic_prefix):
            raise UsageError(
                f"--topic-prefix: {self.topic_prefix!r} cannot start a topic's name; "
                "use up to 200 letters, digits, dots, dashes and underscores"
            )
        sasl = (self.sasl_mechanism, self.sasl_username, self.sasl_password)
        if self.sasl_mechanism == "OAUTHBEARER" or self.sasl_token_file:
            self._check_token()
        elif any(sasl) and not all(sasl):
            raise UsageError(
                "SASL is only partly set; give all of --kafka-sasl-mechanism, "
                "--kafka-sasl-username and --kafka-sasl-password, or none"
            )
        if self.key_file and not self.cert_file:
            raise UsageError("--kafka-key-file needs its certificate; add --kafka-cert-file")
        self._ssl_context()

    @property
    def servers(self) -> list[str]:
        return [server.strip() for server in self.address.split(",")]

    def topic_name(self, topic: Topic) -> str:
        return f"{self.topic_prefix}.{topic}"

    def client_options(self) -> dict[str, Any]:
        """Arguments that aiokafka's clients share. Files are read anew, so rotation works."""
        context = self._ssl_context()
        transport = "SSL" if context else "PLAINTEXT"
        options: dict[str, Any] = {
            "bootstrap_servers": self.servers,
            "client_id": "gpubus",
            "request_timeout_ms": 5000,
            "retry_backoff_ms": 250,
            "security_protocol": f"SASL_{transport}" if self.sasl_mechanism else transport,
            "ssl_context": context,
        }
        if self.sasl_mechanism:
            options |= {
                "sasl_mechanism": self.sasl_mechanism,
                "sasl_plain_username": self.sasl_username,
                "sasl_plain_password": self.sasl_password,
                "sasl_oauth_token_provider": self.sasl_token_file and _token(self.sasl_token_file),
            }
        return options

    def _check_token(self) -> None:
        password = self.sasl_username or self.sasl_password
        if self.sasl_mechanism != "OAUTHBEARER" or not self.sasl_token_file or password:
            raise UsageError(
                "a token needs both --kafka-sasl-mechanism=OAUTHBEARER and "
                "--kafka-sasl-token-file; give those, and no user name or password"
            )
        try:
            _token(self.sasl_token_file).read()
        except OSError as error:
            raise UsageError(
                f"--kafka-sasl-token-file: {describe(error)}; give a file with just the token"
            ) from error

    def _ssl_context(self) -> ssl.SSLContext | None:
        if not (self.tls or self.ca_file or self.cert_file):
            return None
        flag = "--kafka-ca-file"
        try:
            context = trusting(self.ca_file)
            flag = "--kafka-cert-file and --kafka-key-file"
            if self.cert_file:
                context.load_cert_chain(self.cert_file, self.key_file, password="")
        except OSError as error:
            raise UsageError(f"{flag}: {describe(error)}; give readable PEM files") from error
        return context

"""A loopback certificate for the local stack."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

from consumers.security.authority import server_data
from gpubus.local.process import HOST


def write_certificate(cert_file: Path, key_file: Path) -> None:
    """Its file has its authority too, and the key also signs service account tokens."""
    issued = datetime.now(UTC) - timedelta(days=1)  # A simulated node's clock may be hours behind.
    data = server_data({}, [HOST, "localhost"], issued)
    cert_file.write_bytes(data["tls.crt"] + data["ca.crt"])
    key_file.touch(mode=0o600)
    key_file.write_bytes(data["tls.key"])

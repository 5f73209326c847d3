"""A private certificate authority, as pure functions from a Secret's data to what it should be."""

import contextlib
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from ipaddress import ip_address

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from pipeline.errors import UsageError

SERVER_NAME = "gpubus-server"
CA_LIFE = timedelta(days=3650)
LEAF_LIFE = timedelta(days=365)
_CLOCK_SKEW = timedelta(hours=1)
_PEM = serialization.Encoding.PEM

Data = Mapping[str, bytes]


def server_data(data: Data, hosts: Sequence[str], now: datetime) -> dict[str, bytes]:
    """The authority and the server's pair. Whatever is still good is kept, byte for byte."""
    data = dict(data)
    if not any(data.get(key) for key in ("ca.crt", "ca.key", "tls.crt")):
        data["ca.key"] = _key_pem(ec.generate_private_key(ec.SECP256R1()))
    try:
        key = _load_key(data.get("ca.key", b""))
    except (ValueError, TypeError) as error:
        raise UsageError(
            "it holds no ca.key that gpubus wrote; to use your own certificates give "
            "--tls-cert-file, or else empty the Secret"
        ) from error
    # The key and name stay, so clients that hold the earlier certificate trust the new pairs.
    if not _good(data.get("ca.crt"), data["ca.key"], data.get("ca.crt"), now):
        data["ca.crt"] = _authority(key, now)
    return data | _pair(data, data, SERVER_NAME, hosts, now)


def client_data(data: Data, authority: Data, name: str, now: datetime) -> dict[str, bytes]:
    """A pair that can only be a client's, and the authority's certificate without its key."""
    return {**data, "ca.crt": authority["ca.crt"], **_pair(data, authority, name, (), now)}


def _pair(
    data: Data, authority: Data, name: str, hosts: Sequence[str], now: datetime
) -> dict[str, bytes]:
    names = [_host(host) for host in hosts]
    if _good(data.get("tls.crt"), data.get("tls.key"), authority["ca.crt"], now):
        old = x509.load_pem_x509_certificate(data["tls.crt"])
        # Two servers with different names, as in a rolling update, must not take turns.
        if old.subject == _subject(name) and set(names) <= set(alternative_names(old)):
            return {}
        names = list(dict.fromkeys([*names, *alternative_names(old)]))
    key, signer = ec.generate_private_key(ec.SECP256R1()), _load_key(authority["ca.key"])
    uses = [ExtendedKeyUsageOID.CLIENT_AUTH, *([ExtendedKeyUsageOID.SERVER_AUTH] if hosts else [])]
    builder = _builder(name, key, signer, now, LEAF_LIFE, is_authority=False)
    builder = builder.add_extension(x509.ExtendedKeyUsage(uses), critical=False)
    if hosts:
        builder = builder.add_extension(x509.SubjectAlternativeName(names), critical=False)
    certificate = builder.sign(signer, hashes.SHA256())
    return {"tls.crt": certificate.public_bytes(_PEM), "tls.key": _key_pem(key)}


def alternative_names(certificate: x509.Certificate) -> list[x509.GeneralName]:
    try:
        return list(
            certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        )
    except x509.ExtensionNotFound:
        return []


def _good(pem: bytes | None, key: bytes | None, issuer: bytes | None, now: datetime) -> bool:
    """Whether the certificate matches its key and issuer, and has a third of its life left."""
    with contextlib.suppress(ValueError, TypeError, InvalidSignature):
        certificate = x509.load_pem_x509_certificate(pem or b"")
        certificate.verify_directly_issued_by(x509.load_pem_x509_certificate(issuer or b""))
        start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
        matches = certificate.public_key() == _load_key(key or b"").public_key()
        return matches and now < end - (end - start) / 3
    return False


def _authority(key: ec.EllipticCurvePrivateKey, now: datetime) -> bytes:
    builder = _builder("gpubus-ca", key, key, now, CA_LIFE, is_authority=True)
    return builder.sign(key, hashes.SHA256()).public_bytes(_PEM)


def _builder(
    name: str,
    key: ec.EllipticCurvePrivateKey,
    signer: ec.EllipticCurvePrivateKey,
    now: datetime,
    life: timedelta,
    *,
    is_authority: bool,
) -> x509.CertificateBuilder:
    usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=is_authority,
        crl_sign=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder(
            _subject("gpubus-ca"), _subject(name), key.public_key(), x509.random_serial_number()
        )
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + life)
        .add_extension(x509.BasicConstraints(is_authority, None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), False
        )
    )


def _subject(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _load_key(pem: bytes) -> ec.EllipticCurvePrivateKey:
    key = serialization.load_pem_private_key(pem, None)
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise ValueError("not an elliptic-curve key")
    return key


def _key_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())

"""The private authority over the years."""

from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.x509.verification import PolicyBuilder, Store, VerificationError

from consumers.security.authority import client_data, server_data
from pipeline.errors import UsageError

HOST = "gpubus.gpubus.svc"
START = datetime(2030, 1, 1, tzinfo=UTC)


def verify(data, authority, when, host=HOST):
    store = Store([x509.load_pem_x509_certificate(authority)])
    verifier = PolicyBuilder().store(store).time(when).build_server_verifier(x509.DNSName(host))
    return verifier.verify(x509.load_pem_x509_certificate(data["tls.crt"]), [])


def test_pairs_stay_valid_for_fifteen_years_also_for_a_client_that_restarts_every_third():
    data = server_data({}, [HOST], START)
    seen, trusted = {"tls.crt": set(), "ca.crt": set(), "ca.key": set()}, data["ca.crt"]
    for month in range(15 * 12):
        now = START + timedelta(days=30 * month)
        data = server_data(data, [HOST], now)
        trusted = trusted if month % 36 else data["ca.crt"]
        assert verify(data, trusted, now + timedelta(days=60))
        for key, values in seen.items():
            values.add(data[key])
    assert {key: len(values) for key, values in seen.items()} == {
        "tls.crt": 20,
        "ca.crt": 3,
        "ca.key": 1,
    }


def test_servers_with_different_names_settle_on_one_pair():
    both = server_data(server_data({}, [HOST], START), ["other.example"], START)
    assert server_data(both, [HOST], START) == both
    assert verify(both, both["ca.crt"], START, "other.example")


def test_the_schedulers_pair_follows_a_new_authority_and_cannot_serve():
    old, new = server_data({}, [HOST], START), server_data({}, [HOST], START)
    client = client_data({}, old, HOST, START)
    assert client.keys() == {"ca.crt", "tls.crt", "tls.key"}
    assert client_data(client, old, HOST, START) == client
    assert client_data(client, new, HOST, START)["tls.crt"] != client["tls.crt"]
    with pytest.raises(VerificationError):
        verify(client, old["ca.crt"], START)


def test_a_damaged_pair_is_replaced_but_a_strangers_secret_is_left_alone():
    data = server_data({}, [HOST], START)
    mended = server_data(data | {"tls.key": b"x"}, [HOST], START)
    assert verify(mended, data["ca.crt"], START)
    assert mended["tls.key"].startswith(b"-----BEGIN")
    with pytest.raises(UsageError, match="--tls-cert-file"):
        server_data({"tls.crt": data["tls.crt"], "tls.key": data["tls.key"]}, [HOST], START)

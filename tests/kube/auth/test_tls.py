import os
import ssl
import tempfile
from contextlib import suppress
from datetime import UTC, datetime

import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from aioleader._core.errors import ConfigurationError
from aioleader._kube.auth.tls import Pem, Tls


def pem(blob):
    return Pem("the test", blob.bytes().decode())


def serving(ca):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    ca.issue_cert("k.test").configure_cert(context)
    return context


def shake_hands(client_context, server_context):
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = client_context.wrap_bio(down, up, server_hostname="k.test")
    server = server_context.wrap_bio(up, down, server_side=True)
    for side in (client, server) * 3:
        with suppress(ssl.SSLWantReadError):
            side.do_handshake()
    return client.getpeercert(), server.getpeercert()


def test_a_server_from_another_authority_is_refused():
    with pytest.raises(ssl.SSLCertVerificationError):
        shake_hands(Tls(pem(trustme.CA().cert_pem)).context(), serving(trustme.CA()))


def test_an_intermediate_authority_is_enough():
    ca = trustme.CA().create_child_ca()
    assert shake_hands(Tls(pem(ca.cert_pem)).context(), serving(ca))[0]


def test_an_old_authority_that_fails_strict_checks_is_trusted():
    ca = trustme.CA()
    modern = x509.load_pem_x509_certificate(ca.cert_pem.bytes())
    key = serialization.load_pem_private_key(ca.private_key_pem.bytes(), None)
    years = (datetime(year, 1, 1, tzinfo=UTC) for year in (2000, 2999))
    old = (
        x509.CertificateBuilder(modern.subject, modern.subject, key.public_key(), 1, *years)
        .add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
        .sign(key, hashes.SHA256())
    )
    context = Tls(Pem("old", old.public_bytes(serialization.Encoding.PEM).decode())).context()
    assert shake_hands(context, serving(ca))[0]
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    with pytest.raises(ssl.SSLCertVerificationError):
        shake_hands(context, serving(ca))


@pytest.mark.parametrize("in_memory", [True, False] if hasattr(os, "memfd_create") else [False])
def test_an_inline_key_is_presented_and_leaves_no_file(monkeypatch, tmp_path, in_memory):
    if not in_memory:
        monkeypatch.delattr(os, "memfd_create", raising=False)
    ca = trustme.CA()
    server = serving(ca)
    server.verify_mode = ssl.CERT_REQUIRED
    ca.configure_trust(server)
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder / "absent" if in_memory else folder))
    client = pem(ca.issue_cert("me.test").private_key_and_cert_chain_pem)
    _, seen = shake_hands(Tls(pem(ca.cert_pem), (client,)).context(), server)
    assert seen["subjectAltName"] == (("DNS", "me.test"),)
    assert list(folder.iterdir()) == []


def test_an_encrypted_key_is_refused_without_a_prompt():
    key = ec.generate_private_key(ec.SECP256R1()).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(b"password"),
    )
    with pytest.raises(ConfigurationError, match="unencrypted key"):
        Tls(client=(pem(trustme.CA().cert_pem), Pem("key", key.decode()))).context()

"""The keys and certificates of one cluster."""

import datetime
import secrets
from pathlib import Path

import attrs
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from tests.support.ports import HOST

# Of the `kubernetes` Service. It exists only inside the network namespace of tests/pods.
SERVICE_ADDRESS = "10.0.0.1"


@attrs.frozen
class ClientCertificate:
    """The PEM files that identify a user."""

    cert_file: Path
    key_file: Path


class Authority:
    """A CA that signs the API server's certificate and those of its clients.

    It is kept in `directory`, so that several processes can sign with it.
    """

    def __init__(self, directory):
        self._directory = directory
        self.ca_file, key_file = directory / "ca.crt", directory / "ca.key"
        self.server_file = directory / "server.pem"
        self.token_key_file = directory / "tokens.key"
        if key_file.exists():
            self._ca = trustme.CA.from_pem(self.ca_file.read_bytes(), key_file.read_bytes())
            return
        self._ca = trustme.CA()
        self._ca.cert_pem.write_to_path(self.ca_file)
        self._ca.private_key_pem.write_to_path(key_file)
        server = self._ca.issue_cert(HOST, "localhost", "kubernetes.default.svc", SERVICE_ADDRESS)
        server.private_key_and_cert_chain_pem.write_to_path(self.server_file)
        _new_key(self.token_key_file)

    def client_certificate(self, user, groups, lifetime):
        # trustme cannot name several organizations, which is how Kubernetes spells groups.
        stem = secrets.token_hex(6)
        files = ClientCertificate(self._directory / f"{stem}.crt", self._directory / f"{stem}.key")
        subject = [x509.NameAttribute(NameOID.ORGANIZATION_NAME, group) for group in groups]
        now = datetime.datetime.now(datetime.UTC)
        certificate = (
            x509.CertificateBuilder()
            .subject_name(x509.Name([*subject, x509.NameAttribute(NameOID.COMMON_NAME, user)]))
            .issuer_name(x509.load_pem_x509_certificate(self._ca.cert_pem.bytes()).subject)
            .public_key(_new_key(files.key_file).public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - datetime.timedelta(hours=1))
            .not_valid_after(now + datetime.timedelta(seconds=lifetime))
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH]), critical=False)
            .sign(
                serialization.load_pem_private_key(self._ca.private_key_pem.bytes(), None),
                hashes.SHA256(),
            )
        )
        files.cert_file.write_bytes(certificate.public_bytes(serialization.Encoding.PEM))
        return files


def _new_key(path):
    key = ec.generate_private_key(ec.SECP256R1())
    path.write_bytes(
        key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
    )
    return key

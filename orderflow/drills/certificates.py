"""A private certificate authority for the TLS drill."""

from dataclasses import dataclass
from datetime import timedelta
from ipaddress import ip_address
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from shared.testing.ports import LOOPBACK
from shared.values import now


@dataclass(frozen=True)
class Certificates:
    authority: Path
    server: Path
    server_key: Path


def create(folder: Path) -> Certificates:
    """A new authority, and its certificate for the loopback address."""
    folder.mkdir()
    files = Certificates(folder / "ca.pem", folder / "server.pem", folder / "server.key")
    authority_key, server_key = (
        ec.generate_private_key(ec.SECP256R1()),
        ec.generate_private_key(ec.SECP256R1()),
    )

    def issue(path: Path, name: str, key: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType) -> None:
        builder = x509.CertificateBuilder(
            issuer_name=x509.Name.from_rfc4514_string(f"CN={folder.name}"),
            subject_name=x509.Name.from_rfc4514_string(f"CN={name}"),
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now() - timedelta(hours=1),
            not_valid_after=now() + timedelta(days=1),
        )
        identifiers = (
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key()),
        )
        for extension in (*extensions, *identifiers):
            builder = builder.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
        path.write_bytes(builder.sign(authority_key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM))

    signs_certificates = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    issue(files.authority, folder.name, authority_key, x509.BasicConstraints(True, 0), signs_certificates)
    issue(
        files.server,
        "server",
        server_key,
        x509.SubjectAlternativeName([x509.IPAddress(ip_address(LOOPBACK))]),
    )
    files.server_key.touch(mode=0o600)
    files.server_key.write_bytes(
        server_key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
    )
    return files

"""A private certificate authority for the TLS drill."""

from dataclasses import dataclass
from pathlib import Path

import trustme

from shared.testing.ports import LOOPBACK


@dataclass(frozen=True)
class Certificates:
    authority: Path
    server: Path
    server_key: Path


def create(folder: Path) -> Certificates:
    """A new authority, and its certificate for the loopback address."""
    folder.mkdir()
    files = Certificates(folder / "ca.pem", folder / "server.pem", folder / "server.key")
    authority = trustme.CA()
    issued = authority.issue_cert(LOOPBACK)
    authority.cert_pem.write_to_path(files.authority)
    issued.cert_chain_pems[0].write_to_path(files.server)
    files.server_key.touch(mode=0o600)
    issued.private_key_pem.write_to_path(files.server_key)
    return files

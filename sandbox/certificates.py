"""Create the cluster's certificate authority, its only certificate, and kubeconfigs that use them."""

import base64
import ipaddress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import yaml
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

CONTEXT = "konduktor-sandbox"


def write_certificates(folder: Path, addresses: list[str]) -> None:
    """Write ca.crt, tls.crt and tls.key to `folder`.

    tls.crt is both the server certificate for `addresses` and the client certificate of an administrator.
    """
    authority_key = ec.generate_private_key(ec.SECP256R1())
    key = ec.generate_private_key(ec.SECP256R1())
    authority_name = x509.Name.from_rfc4514_string("CN=sandbox-authority")
    now = datetime.now(UTC)
    common = (
        x509.CertificateBuilder()
        .issuer_name(authority_name)
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=365))
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key()), False)
    )
    signs_certificates = x509.KeyUsage(True, False, False, False, False, True, True, False, False)
    authority = (
        common.subject_name(authority_name)
        .public_key(authority_key.public_key())
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), True)
        .add_extension(signs_certificates, True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(authority_key.public_key()), False)
    )
    names = [x509.IPAddress(ipaddress.ip_address(address)) for address in addresses]
    key_usages = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
    leaf = (
        common.subject_name(x509.Name.from_rfc4514_string("CN=sandbox,O=system:masters"))
        .public_key(key.public_key())
        .add_extension(x509.SubjectAlternativeName([*names, x509.DNSName("kubernetes.default.svc")]), False)
        .add_extension(x509.ExtendedKeyUsage(key_usages), False)
    )
    pem = serialization.Encoding.PEM
    for name, builder in (("ca.crt", authority), ("tls.crt", leaf)):
        certificate = builder.serial_number(x509.random_serial_number()).sign(authority_key, hashes.SHA256())
        (folder / name).write_bytes(certificate.public_bytes(pem))
    key_format = serialization.PrivateFormat.TraditionalOpenSSL
    (folder / "tls.key").write_bytes(key.private_bytes(pem, key_format, serialization.NoEncryption()))


def encoded(file: Path) -> str:
    """Return the file's content in base64."""
    return base64.b64encode(file.read_bytes()).decode()


def write_kubeconfig(path: Path, certificates: Path, port: int, address: str = "127.0.0.1") -> None:
    cluster = {
        "server": f"https://{address}:{port}",
        "certificate-authority-data": encoded(certificates / "ca.crt"),
    }
    user = {
        "client-certificate-data": encoded(certificates / "tls.crt"),
        "client-key-data": encoded(certificates / "tls.key"),
    }
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": CONTEXT,
        "clusters": [{"name": CONTEXT, "cluster": cluster}],
        "users": [{"name": CONTEXT, "user": user}],
        "contexts": [{"name": CONTEXT, "context": {"cluster": CONTEXT, "user": CONTEXT}}],
    }
    path.touch(0o600)
    path.write_text(yaml.safe_dump(config))

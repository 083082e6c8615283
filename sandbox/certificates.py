"""Create the cluster's certificate authority, its certificates, and kubeconfigs that use them."""

import base64
import ipaddress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import yaml
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from sandbox.isolation import DOMAIN

CONTEXT = "konduktor-sandbox"
# The API server has this name when it passes a user's request on to an extension API server.
FRONT_PROXY = "front-proxy"


def write_certificates(folder: Path, addresses: list[str]) -> None:
    """Write ca.crt to `folder`, and a .crt and a .key file for each of tls, gateway and front-proxy.

    tls.crt is both the server certificate for `addresses` and the client certificate of an administrator.
    """
    authority_key = ec.generate_private_key(ec.SECP256R1())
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
    pem = serialization.Encoding.PEM

    def sign(name: str, builder: x509.CertificateBuilder) -> None:
        certificate = builder.serial_number(x509.random_serial_number()).sign(authority_key, hashes.SHA256())
        (folder / f"{name}.crt").write_bytes(certificate.public_bytes(pem))

    def issue(name: str, subject: str, *hosts: x509.GeneralName) -> None:
        key = ec.generate_private_key(ec.SECP256R1())
        key_usages = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
        leaf = (
            common.subject_name(x509.Name.from_rfc4514_string(subject))
            .public_key(key.public_key())
            .add_extension(x509.SubjectAlternativeName(hosts), False)
            .add_extension(x509.ExtendedKeyUsage(key_usages), False)
        )
        sign(name, leaf)
        key_format = serialization.PrivateFormat.TraditionalOpenSSL
        (folder / f"{name}.key").write_bytes(key.private_bytes(pem, key_format, serialization.NoEncryption()))

    sign("ca", authority)
    ips = [x509.IPAddress(ipaddress.ip_address(address)) for address in addresses]
    services = [x509.DNSName("kubernetes.default.svc"), x509.DNSName("*.kube-system.svc")]
    issue("tls", "CN=sandbox,O=system:masters", *ips, *services)
    issue("gateway", "CN=gateway", x509.DNSName(f"*.{DOMAIN}"))
    issue(FRONT_PROXY, f"CN={FRONT_PROXY}", x509.DNSName(FRONT_PROXY))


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

"""The certificates by which a deployment's own processes know each other. They are PEM texts, by their files' names.

An authority signs one for each holder, and its key is then forgotten, so nobody can make another.
"""

import ipaddress
import ssl
import tempfile
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from router.gateway import Identity

Certificates = Mapping[str, str]
AUTHORITY = "ca.crt"
CONTROLLER, GATEWAY, FRONTEND = _HOLDERS = ("controller", "gateway", "frontend")
_LIFETIME, _CLOCK_SKEW = timedelta(days=3650), timedelta(days=1)
_NEXT = "next-"
_OTHER_KEY_USES = ("content_commitment", "key_encipherment", "data_encipherment", "key_agreement", "crl_sign")


def issue(controller_host: str | None = None) -> Certificates:
    """Without the controller's host name, they are for processes that all listen on loopback."""
    signer, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    issuer = _name(f"trimtab {x509.random_serial_number():x}")

    def signed(subject: x509.Name, key: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType) -> str:
        period = (now - _CLOCK_SKEW, now + _LIFETIME)
        builder = x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number(), *period)
        identifiers = (
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
        )
        for extension in (*identifiers, *extensions):
            builder = builder.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
        return builder.sign(signer, hashes.SHA256()).public_bytes(serialization.Encoding.PEM).decode()

    unused = dict.fromkeys((*_OTHER_KEY_USES, "encipher_only", "decipher_only"), False)
    signs = x509.KeyUsage(digital_signature=True, key_cert_sign=True, **unused)
    files = {AUTHORITY: signed(issuer, signer, x509.BasicConstraints(ca=True, path_length=0), signs)}
    for holder in _HOLDERS:
        key = ec.generate_private_key(ec.SECP256R1())
        host = x509.DNSName(controller_host if controller_host and holder == CONTROLLER else holder)
        loopback = [] if controller_host else [x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]
        files[f"{holder}.crt"] = signed(_name(holder), key, x509.SubjectAlternativeName([host, *loopback]))
        files[f"{holder}.key"] = key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        ).decode()
    return files


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, common_name)])


def overlapping(old: Certificates, new: Certificates) -> Certificates:
    """Both authorities are trusted, and the controller keeps the certificate that every running pod knows."""
    shown = (f"{CONTROLLER}.crt", f"{CONTROLLER}.key")
    waiting = {_NEXT + name: new[name] for name in (AUTHORITY, *shown)}
    return {**new, **waiting, **{name: old[name] for name in shown}, AUTHORITY: old[AUTHORITY] + new[AUTHORITY]}


def without_overlap(files: Certificates) -> Certificates:
    waiting = {name.removeprefix(_NEXT): text for name, text in files.items() if name.startswith(_NEXT)}
    return {name: text for name, text in files.items() if not name.startswith(_NEXT)} | waiting


def are_due(files: Certificates) -> bool:
    """Whether to replace them. Raises `KeyError` or `ValueError` for ones that are incomplete or damaged."""
    x509.load_pem_x509_certificates(files[AUTHORITY].encode())
    ends = []
    for holder in _HOLDERS:
        certificate = x509.load_pem_x509_certificate(files[f"{holder}.crt"].encode())
        if (
            serialization.load_pem_private_key(files[f"{holder}.key"].encode(), None).public_key()
            != certificate.public_key()
        ):
            raise ValueError(f"the key of the {holder} is not its certificate's")
        ends.append(certificate.not_valid_after_utc)
    return max(ends) - datetime.now(UTC) < _LIFETIME / 2


def identity_in(folder: Path, holder: str) -> Identity:
    return Identity(str(folder / AUTHORITY), str(folder / f"{holder}.crt"), str(folder / f"{holder}.key"))


def write_into(folder: Path, files: Certificates) -> None:
    for name, text in files.items():
        (folder / name).write_text(text)


def client_context(identity: Identity) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=identity.authority)
    context.load_cert_chain(identity.certificate, identity.key)
    return context


def server_context(files: Certificates) -> ssl.SSLContext:
    """The controller's, for clients that have a certificate."""
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cadata=files[AUTHORITY])
    context.verify_mode = ssl.CERT_REQUIRED
    with tempfile.NamedTemporaryFile("w") as file:
        print(files[f"{CONTROLLER}.crt"], files[f"{CONTROLLER}.key"], sep="\n", file=file, flush=True)
        context.load_cert_chain(file.name)
    return context

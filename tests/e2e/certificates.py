"""Certificates for tests, made by openssl."""

import ssl
import subprocess
from dataclasses import dataclass
from pathlib import Path

LOOPBACK = "IP:127.0.0.1,IP:::1,DNS:localhost"


@dataclass
class Identity:
    cert: Path
    key: Path

    @property
    def flags(self):
        return ["--tls-cert-file", self.cert, "--tls-key-file", self.key]

    def issue(self, name, names=LOOPBACK):
        return certify(self.cert.parent, name, names, self)

    def client(self, identity=None):
        """The context of a client that trusts this authority, and shows `identity`."""
        context = ssl.create_default_context(cafile=self.cert)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if identity:
            context.load_cert_chain(identity.cert, identity.key)
        return context


def certify(folder, name, names=LOOPBACK, issuer=None):
    """Without an issuer, the certificate signs itself. It can issue others in either case."""
    made = Identity(folder / f"{name}.crt", folder / f"{name}.key")
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    command += ["-subj", f"/CN={name}", "-addext", f"subjectAltName={names}", "-out", made.cert, "-keyout", made.key]
    signer = ["-CA", issuer.cert, "-CAkey", issuer.key] if issuer else []
    subprocess.run(command + signer, check=True, capture_output=True)
    return made

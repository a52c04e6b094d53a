"""An upstream's own CA bundle and client certificate."""

import hashlib
import ssl
from dataclasses import dataclass, field
from pathlib import Path

from kvfence.errors import ConfigError
from kvfence.policy.models import TlsPolicy


@dataclass(frozen=True, slots=True)
class Tls:
    """Compares by file contents, so that a reload keeps its connections and a renewed certificate gets new ones."""

    fingerprint: bytes
    context: ssl.SSLContext = field(compare=False)


def load_tls(upstream: str, policy: TlsPolicy | None) -> Tls | None:
    if policy is None:
        return None
    try:
        contents = [
            Path(name).read_bytes() if name else b"" for name in (policy.ca_file, policy.cert_file, policy.key_file)
        ]
        context = ssl.create_default_context(cafile=policy.ca_file)
        if policy.cert_file:
            context.load_cert_chain(policy.cert_file, policy.key_file, password="")
    except OSError as error:
        fix = "Give readable PEM files, with a key that fits the certificate and has no password."
        raise ConfigError(f"upstreams.{upstream}.tls cannot be loaded ({error.strerror}). {fix}") from None
    return Tls(hashlib.sha256(repr(contents).encode()).digest(), context)

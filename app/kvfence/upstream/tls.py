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
    key, contents = "", []
    try:
        for key in ("ca_file", "cert_file", "key_file"):
            contents.append(Path(name).read_bytes() if (name := getattr(policy, key)) else b"")
        key = "ca_file"
        context = ssl.create_default_context(cafile=policy.ca_file)
        if policy.cert_file:
            key = "cert_file"
            context.load_cert_chain(policy.cert_file, policy.key_file, password="")
    except (OSError, ValueError) as error:
        fix = "Give readable PEM files, with a key that fits the certificate and has no password."
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(f"upstreams.{upstream}.tls.{key} cannot be loaded ({cause}). {fix}") from None
    return Tls(hashlib.sha256(repr(contents).encode()).digest(), context)

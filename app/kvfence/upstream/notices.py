"""Values that processes leave for each other in a store that is not trusted."""

import base64
from typing import Protocol

from cryptography.fernet import Fernet

from kvfence.auth.keys import mac


class Noticeboard(Protocol):
    async def notice(self, name: str, value: bytes = b"", seconds: float = 0, replace: bool = True) -> bytes | None: ...


def sealed_place(key: bytes, *subject: bytes) -> tuple[str, Fernet]:
    """Returns a notice's name, and a seal that opens only what was posted under that name."""
    return mac(key, b"name", *subject)[:16].hex(), Fernet(base64.urlsafe_b64encode(mac(key, b"seal", *subject)))

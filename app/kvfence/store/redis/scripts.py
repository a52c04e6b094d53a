"""The Lua scripts. Each is the shared files, followed by its own."""

import hashlib
from dataclasses import dataclass
from importlib.resources import files
from typing import Self

SHARED = ("generations", "share", "shelf", "limits")


@dataclass(frozen=True, slots=True)
class Script:
    source: bytes
    sha: bytes

    @classmethod
    def load(cls, name: str) -> Self:
        folder = files("kvfence.store.redis") / "lua"
        source = b"\n".join((folder / f"{part}.lua").read_bytes() for part in (*SHARED, name))
        return cls(source, hashlib.sha1(source, usedforsecurity=False).hexdigest().encode())

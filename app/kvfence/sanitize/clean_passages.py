"""The passages in which the sanitizer has found nothing, so that an agent's earlier turns are not scanned again."""

import hashlib
from typing import NamedTuple

import orjson

from kvfence.apis.content import Passage

MAX_DIGESTS = 2**18


class CleanPassages(NamedTuple):
    """One scope's view of its tenant's digests. Without `key`, another scope can neither match nor make one."""

    key: bytes
    digests: set[bytes]

    def digest_of(self, rules: bytes, passage: Passage, parts: list[str]) -> bytes:
        """Covers all that decides what a scan finds. `rules` is the sanitizer's fingerprint."""
        digest = hashlib.sha256(self.key + rules)
        digest.update(orjson.dumps((passage.text_source, passage.escaped, parts)))
        return digest.digest()[:20]

    def add(self, digest: bytes) -> None:
        if len(self.digests) < MAX_DIGESTS:
            self.digests.add(digest)

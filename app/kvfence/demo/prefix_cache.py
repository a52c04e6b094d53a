"""A prefix cache that works as vLLM's does, but holds only the hashes of its blocks."""

import hashlib
from collections import OrderedDict
from collections.abc import Sequence
from itertools import takewhile

import orjson

BLOCK_TOKENS = 16

Token = str | int


def block_hashes(tokens: Sequence[Token], salt: str | None) -> list[bytes]:
    """One hash for each full block. It covers the salt and every token up to the block's end."""
    hashes = []
    chain = hashlib.sha256(orjson.dumps(salt))
    for end in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
        chain.update(orjson.dumps(tokens[end - BLOCK_TOKENS : end]))
        hashes.append(chain.digest())
    return hashes


class PrefixCache:
    def __init__(self, max_blocks: int) -> None:
        self._max_blocks = max_blocks
        self._blocks: OrderedDict[bytes, None] = OrderedDict()

    def cached_tokens(self, tokens: Sequence[Token], salt: str | None) -> int:
        # The last token is always computed, because the answer starts from its logits.
        found = takewhile(self._blocks.__contains__, block_hashes(tokens[:-1], salt))
        return len(list(found)) * BLOCK_TOKENS

    def add(self, tokens: Sequence[Token], salt: str | None) -> None:
        # Backwards, so that a prompt loses its tail first: a block is no use without those before it.
        for block in reversed(block_hashes(tokens, salt)):
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) > self._max_blocks:
            self._blocks.popitem(last=False)

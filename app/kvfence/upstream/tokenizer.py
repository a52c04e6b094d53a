"""A tokenizer that caches nothing between texts. Importing it needs the tokenizer or semantic extra."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import tokenizers

# Encoding takes over a hundred times a text's size in memory, so a long one is counted piece by piece.
_PIECE_CHARS = 65_536


class Tokenizer:
    """Blocking and thread-safe. Raises ValueError for a file that is no tokenizer."""

    def __init__(self, path: Path) -> None:
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception:  # The library raises no narrower class.
            raise ValueError("not a tokenizer") from None
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        # These models cache each word's tokens, which would make a word quicker once any tenant had sent it.
        if isinstance(self._tokenizer.model, tokenizers.models.BPE | tokenizers.models.Unigram):
            self._tokenizer.model._resize_cache(0)
        self.ids("The library builds its tables at the first text. Café, 漢字, 42.")

    def ids(self, text: str, *, special: bool = True) -> list[int]:
        text = text.encode(errors="replace").decode()
        # Unlike `encode`, this lets other threads run.
        return list(self._tokenizer.encode_batch_fast([text], add_special_tokens=special)[0].ids)

    def count(self, texts: Sequence[str]) -> int:
        return sum(len(self.ids(piece, special=False)) for text in texts for piece in _pieces(text))


def _pieces(text: str) -> Iterator[str]:
    """Cuts before a space where it can, since a token seldom spans that place."""
    start = 0
    while len(text) - start > _PIECE_CHARS:
        space = text.rfind(" ", start + _PIECE_CHARS // 2, start + _PIECE_CHARS)
        end = space if space >= 0 else start + _PIECE_CHARS
        yield text[start:end]
        start = end
    yield text[start:]

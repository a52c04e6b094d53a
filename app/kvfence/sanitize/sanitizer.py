"""Applies the text rules to a request."""

from dataclasses import dataclass

from kvfence.errors import BadRequestError
from kvfence.protocol.reading import Reading, Voice

_CHATML = ("<|im_start|>", "<|im_end|>", "<|endoftext|>")


@dataclass(frozen=True, slots=True)
class Finding:
    rule: str
    path: str


class Sanitizer:
    def __init__(self, max_prompt_chars: int) -> None:
        self._max_prompt_chars = max_prompt_chars
        self.fingerprint = b"chatml"

    def clean(self, reading: Reading) -> list[Finding]:
        texts = [(passage.voice, spot, spot.read()) for passage in reading.passages for spot in passage.spots]
        size = reading.token_ids + sum(len(text) for _, _, text in texts)
        if size > self._max_prompt_chars:
            message = f"The prompt has {size} characters, and the limit is {self._max_prompt_chars}. Shorten it."
            raise BadRequestError("prompt_too_long", message)
        findings = []
        for voice, spot, text in texts:
            if voice is not Voice.RAW and not self.is_clean_answer([text]):
                for token in _CHATML:
                    text = text.replace(token, token[0] + "~" + token[1:])
                spot.write(text)
                findings.append(Finding("control-token", spot.path))
        return findings

    def is_clean_answer(self, texts: list[str]) -> bool:
        return not any(token in text for text in texts for token in _CHATML)

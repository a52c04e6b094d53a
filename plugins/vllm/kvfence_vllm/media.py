"""Mixes a labelled salt into the hash of each image, audio clip and video, which keys all of vLLM's media caches."""

import functools
from collections.abc import Callable
from typing import Any

from kvfence_vllm.label import UNLABELLED, label_of


def salt_media_hashes(renderer: Any) -> None:
    renderer._process_tokens = _salting(renderer._process_tokens)
    renderer._process_tokens_async = _salting(renderer._process_tokens_async)


def _salting(process: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(process)
    def salting(renderer: Any, prompt: dict[str, Any], **options: Any) -> Any:
        return process(renderer, salted(prompt), **options)

    return salting


def salted(prompt: dict[str, Any]) -> dict[str, Any]:
    """The media have been loaded by now, so their loading options serve only as part of their hash."""
    media, salt = prompt.get("multi_modal_data"), prompt.get("cache_salt")
    if not media or label_of(salt) is UNLABELLED:
        return prompt
    options = prompt.get("media_io_kwargs") or {}
    return prompt | {"media_io_kwargs": options | {kind: {**options.get(kind, {}), "salt": salt} for kind in media}}

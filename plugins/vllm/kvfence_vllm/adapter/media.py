"""Mixes a labelled salt into the hash of each image, audio clip and video, which keys all of vLLM's media caches."""

import functools
from collections.abc import Callable
from typing import Any
from unittest.mock import Mock

from kvfence_vllm.guard import Guard, UnsupportedError
from kvfence_vllm.label import UNLABELLED, SaltWatch, label_of, new_salt


def salt_media_hashes(guard: Guard) -> None:
    from vllm.renderers.base import BaseRenderer

    watch = SaltWatch()

    def salted(prompt: dict[str, Any]) -> dict[str, Any]:
        return guard.run(lambda: _salted(prompt, watch.salt_for(prompt.get("cache_salt")))) or prompt

    if len({_hash_of_an_image(BaseRenderer, new_salt("0" * 16, 0)) for _ in range(2)}) != 2:
        raise UnsupportedError("a salt does not reach this vLLM's media hashes")
    for name in ("_process_tokens", "_process_tokens_async"):
        setattr(BaseRenderer, name, _salting(getattr(BaseRenderer, name), salted))


def _salting(process: Callable[..., Any], salted: Callable[[Any], Any]) -> Callable[..., Any]:
    @functools.wraps(process)
    def salting(renderer: Any, prompt: dict[str, Any], *args: Any, **options: Any) -> Any:
        return process(renderer, salted(prompt), *args, **options)

    return salting


def _salted(prompt: dict[str, Any], salt: str | None) -> dict[str, Any]:
    """The media have been loaded by now, so their loading options serve only as part of their hash."""
    media = prompt.get("multi_modal_data")
    if not media or label_of(salt) is UNLABELLED:
        return prompt
    options = prompt.get("media_io_kwargs") or {}
    return prompt | {"media_io_kwargs": options | {kind: {**options.get(kind, {}), "salt": salt} for kind in media}}


def _hash_of_an_image(renderer_class: Any, salt: str) -> str:
    """Follows a prompt through vLLM's own code as far as its hash, with no model."""
    from PIL import Image
    from vllm.multimodal.parse import MultiModalDataParser
    from vllm.multimodal.processing import ProcessorInputs

    media, renderer = {"image": [Image.new("RGB", (1, 1))]}, Mock()
    renderer._process_multimodal.return_value = {"type": "multimodal"}
    renderer_class._process_tokens(renderer, _salted({"prompt_token_ids": [1], "multi_modal_data": media}, salt))
    options = renderer._process_multimodal.call_args.kwargs["media_io_kwargs"] or {}
    inputs = ProcessorInputs([1], MultiModalDataParser().parse_mm_data(media), media_io_kwargs=options)
    return str(inputs.get_mm_hashes("model", "sha256")["image"][0])

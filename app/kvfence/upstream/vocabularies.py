"""Finds a model's files in a folder or on Hugging Face, and loads each tokenizer that the policy names once."""

from pathlib import Path

import orjson

from kvfence.errors import ConfigError
from kvfence.sanitize.vocabulary import Vocabulary


def model_file(model: str, name: str) -> Path | None:
    if not model:
        raise ConfigError("is empty; give a Hugging Face name or a folder")
    if Path(model).is_dir():
        path = Path(model, name)
        return path if path.is_file() else None
    if model.startswith(("/", ".", "~")):
        raise ConfigError("names a folder that does not exist")
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        # Startup should not depend on the hub when an earlier run has left the answer on disk.
        cached = try_to_load_from_cache(model, name)
        if cached is not None:
            return Path(cached) if isinstance(cached, str) else None
        return Path(hf_hub_download(model, name))
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:
        fix = "check the name, set HF_TOKEN if the model is gated, or give a folder"
        raise ConfigError(
            f"is no folder, and cannot be fetched from Hugging Face ({type(error).__name__}); {fix}"
        ) from None


class Vocabularies:
    def __init__(self) -> None:
        self._loaded: dict[str | None, Vocabulary] = {None: Vocabulary()}

    def of(self, upstream: str, tokenizer: str | None) -> Vocabulary:
        if tokenizer is not None and tokenizer not in self._loaded:
            try:
                self._loaded[tokenizer] = _load(tokenizer)
            except ConfigError as error:
                raise ConfigError(f"upstreams.{upstream}.tokenizer {error}.") from None
        return self._loaded[tokenizer]


def _load(model: str) -> Vocabulary:
    try:
        from kvfence.upstream.tokenizer import Tokenizer
    except ImportError:
        fix = "in kvfence's checkout, run `pip install '.[tokenizer]'`"
        raise ConfigError(f"needs the tokenizer extra; {fix}") from None
    path = model_file(model, "tokenizer.json")
    if path is None:
        raise ConfigError("has no tokenizer.json; name a model or a folder that has one")
    try:
        tokenizer = Tokenizer(path)
        added = {token["content"]: token["special"] for token in orjson.loads(path.read_bytes())["added_tokens"]}
        template = _chat_template(model)
    except (OSError, ValueError, LookupError):
        raise ConfigError("has files that cannot be read as a tokenizer; fetch them again") from None
    try:
        return Vocabulary.of_model(added, template, tokenizer.count)
    except ValueError as error:
        raise ConfigError(f"has {error}; leave it out") from None


def _chat_template(model: str) -> str:
    config = model_file(model, "tokenizer_config.json")
    if config and (template := orjson.loads(config.read_bytes()).get("chat_template")):
        return str(template)
    path = model_file(model, "chat_template.jinja")
    return path.read_text("utf-8") if path else ""

"""Loads the tokenizers that the policy names, each once."""

import orjson

from kvfence.errors import ConfigError
from kvfence.sanitize.vocabulary import Vocabulary
from kvfence.upstream.hub import model_file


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
        raise ConfigError("needs the tokenizer extra; in kvfence's checkout, run: pip install '.[tokenizer]'") from None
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

"""Reads the request of each public prefix, and refuses what would be refused from a tenant."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from kvfence.apis.base import Api
from kvfence.apis.bodies import load_part, split_body
from kvfence.apis.call import ApiCall, parse_call
from kvfence.apis.content import Json
from kvfence.apis.jsontext import dump
from kvfence.apis.openings import one_token_request
from kvfence.apis.prompts import is_batch
from kvfence.apis.registry import APIS
from kvfence.errors import ConfigError, RequestError
from kvfence.policy.advice import did_you_mean
from kvfence.policy.document import Document, Mistake
from kvfence.policy.files import NamedFiles
from kvfence.policy.models import Policy, PublicPrefix, SanitizePolicy
from kvfence.policy.sanitizers import SanitizerFactory
from kvfence.sanitize.vocabulary import Vocabulary


class PrefixLoader:
    def __init__(self, policy: Policy, document: Document, files: NamedFiles) -> None:
        self._policy, self._document, self._files = policy, document, files
        self._vocabulary = Vocabulary()

    def load(self) -> Iterator[Mistake]:
        """Gives each entry its `body`, or yields what is wrong with it."""
        for name, entry in self._policy.public_prefixes.items():
            place, key = self._document.locate(("public_prefixes", name, "request"))
            path = Path(place.file).parent / entry.request if entry.request else None
            subject = f"names {path}, which" if path else "has a request that"
            if advice := self._why_no_rules(entry):
                yield Mistake(*self._document.locate(key[:2]), advice)
                continue
            try:
                entry.load(self._checked(entry, self._files.read(path) if path else b"{}"))
            except ConfigError as error:
                yield Mistake(place, key, f"{subject} {error}")
            except RequestError as error:
                yield Mistake(place, key, f"{subject} is refused: {error.message.removesuffix('.')}")

    @cached_property
    def _sanitizers(self) -> SanitizerFactory:
        return SanitizerFactory(self._policy)

    def _why_no_rules(self, entry: PublicPrefix) -> str | None:
        tenants, plans = {"default", *self._policy.tenants}, self._policy.plans
        for kind, name, known in (("tenant", entry.sanitize_policy, tenants), ("plan", entry.plan, plans)):
            if name is not None and name not in known:
                return f"names a {kind} that does not exist; " + (did_you_mean(name, known) or "add it")
        if entry.request is None and not self._policy.rules_for(entry).system_prompt:
            return "has no `request`, and its rules pin no system_prompt; give one of the two"
        return None

    def _checked(self, entry: PublicPrefix, raw: bytes) -> Json:
        api, rules = APIS[entry.route], self._policy.rules_for(entry)
        body: Json = one_token_request(api, load_part(dump(split_body(raw)), depth=0))
        if not (entry.models or body.get("model")):
            raise ConfigError("has no model; add one to it, or give this entry `models`")
        call = _parsed(api, {**body, "model": "any"} if entry.models else body, rules)
        self._sanitizers.sanitizer(rules, self._vocabulary).clean(call.content).require_unblocked()
        if rules.system_prompt:
            call.pin(rules.system_prompt)
        return body


def _parsed(api: Api, body: Json, rules: SanitizePolicy) -> ApiCall:
    call = parse_call(api, dump(body), rules.extra_fields)
    if media := call.content.media:
        raise ConfigError(f"has media at '{media[0].source.path}'; only text can be public, so take that out")
    if is_batch(call.body.get("prompt")):
        raise ConfigError("has a batch of prompts; give each an entry of its own")
    if call.content.unknown and rules.unknown_fields == "reject":
        raise ConfigError(f"has the unknown field '{call.content.unknown[0].ref.path}'; take that out")
    return call

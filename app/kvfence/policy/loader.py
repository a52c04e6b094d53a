"""Loads a policy, or says all that is wrong with it."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import ValidationError

from kvfence.errors import ConfigError
from kvfence.policy.advice import MAX_REPORTED, advise, did_you_mean, dotted, report
from kvfence.policy.budgets import unpriced_budgets
from kvfence.policy.document import Document, KeyPath, Mistake
from kvfence.policy.files import NamedFiles, PolicyFile, read_files
from kvfence.policy.models import Policy, SanitizePolicy
from kvfence.policy.prefixes import PrefixLoader
from kvfence.sanitize.boundaries import CONTROL_TOKEN, EVERYDAY_TOKEN
from kvfence.sanitize.signatures import builtin_signatures, check_pattern


def load_policy(path: Path) -> Policy:
    """Reads a YAML file, or a folder of them. A ConfigError names the file, line, key and fix of each mistake."""
    return policy_from(read_files(path))


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pauses garbage collection: a large policy would trigger several full collections, each stalling every thread."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def policy_from(files: Iterable[PolicyFile]) -> Policy:
    return policy_and_places(files)[0]


@_collector_paused()
def policy_and_places(files: Iterable[PolicyFile], named: NamedFiles | None = None) -> tuple[Policy, dict[str, str]]:
    """Also returns the file that each tenant is in. `named` keeps the request files that were read."""
    document = Document(files)
    mistakes = [*document.mistakes, *_unknown_tenants(document)]
    try:
        policy = Policy.model_validate(document.data)
    except ValidationError as error:
        mistakes += [Mistake(*document.locate(fault["loc"]), advise(fault)) for fault in error.errors()]
    else:
        mistakes += [*_repeated_digests(policy, document), *_faulty_rules(policy, document)]
        mistakes += [*_faulty_dedications(policy, document), *_faulty_embedder(policy, document)]
        mistakes += _unknown_plans(policy, document)
        mistakes += [Mistake(*document.locate(path), advice) for path, advice in dict(unpriced_budgets(policy)).items()]
        # Their check runs the policy's own rules, which have to be sound first.
        if policy.public_prefixes and not mistakes:
            mistakes += PrefixLoader(policy, document, named or NamedFiles()).load()
    if mistakes:
        raise ConfigError(report(mistakes))
    return policy, {name: document.locate(("tenants", name))[0].file for name in policy.tenants}


def _unknown_tenants(document: Document) -> Iterator[Mistake]:
    tenants = document.data.get("tenants", {})
    if not isinstance(tenants, dict):
        return
    known = {"default", *tenants}
    unknown = [
        (section, name)
        for section, entries in document.data.items()
        if section.endswith("_policy") and isinstance(entries, dict)
        for name in entries
        if name not in known
    ]
    for path in unknown:
        # Each guess compares the name with every tenant's, which takes too long for a flood of them.
        guess = did_you_mean(path[1], known) if len(unknown) <= MAX_REPORTED else None
        advice = "is for a tenant that does not exist; add it under `tenants`, or remove this entry"
        yield Mistake(*document.locate(path), f"{advice}; {guess}" if guess else advice)


def _repeated_digests(policy: Policy, document: Document) -> Iterator[Mistake]:
    first_seen: dict[str, KeyPath] = {}
    for path, key in policy.placed_keys():
        first = first_seen.setdefault(key.digest, path)
        if first != path:
            where = f"{dotted(first)} at {document.locate(first)[0]}"
            advice = f"has the same digest as {where}; remove this one and make another"
            yield Mistake(*document.locate(path), advice)


def _faulty_rules(policy: Policy, document: Document) -> Iterator[Mistake]:
    known = {CONTROL_TOKEN, EVERYDAY_TOKEN, *(rule.id for rule in builtin_signatures())}
    for index, rule in enumerate(policy.signatures):
        if rule.id in known:
            yield Mistake(*document.locate(("signatures", index, "id")), f"repeats the id {rule.id}; choose another")
        known.add(rule.id)
        try:
            check_pattern(rule.pattern)
        except ValueError as error:
            advice = f"of the rule {rule.id} cannot be used ({error}); write it in RE2's syntax, in single quotes"
            yield Mistake(*document.locate(("signatures", index, "pattern")), advice)
    sections: dict[KeyPath, SanitizePolicy] = {
        **{("sanitize_policy", name): section for name, section in policy.sanitize_policy.items()},
        **{("plans", name, "sanitize_policy"): plan.sanitize_policy for name, plan in policy.plans.items()},
    }
    for path, section in sections.items():
        for index, advice in faulty_disabled_rules(policy, section):
            yield Mistake(*document.locate((*path, "disabled_rules", index)), advice)


def faulty_disabled_rules(policy: Policy, section: SanitizePolicy) -> Iterator[tuple[int, str]]:
    """Yields the index of each rule that cannot be disabled, and why."""
    if not section.disabled_rules:
        return
    known = {rule.id for rule in builtin_signatures()} | {rule.id for rule in policy.signatures}
    for index, name in enumerate(section.disabled_rules):
        if name in (CONTROL_TOKEN, EVERYDAY_TOKEN):
            yield (
                index,
                "guards the role boundaries, and stays on; to break fewer tokens, name the upstream's tokenizer",
            )
        elif name not in known:
            yield index, "is not a rule; " + (did_you_mean(name, known) or "the rules are " + ", ".join(sorted(known)))


def why_no_plan(policy: Policy, name: str | None) -> str | None:
    if name is None or name in policy.plans:
        return None
    return "is not under `plans` in the policy; " + (did_you_mean(name, policy.plans) or "add it there")


def _unknown_plans(policy: Policy, document: Document) -> Iterator[Mistake]:
    for name, tenant in policy.tenants.items():
        if advice := why_no_plan(policy, tenant.plan):
            yield Mistake(*document.locate(("tenants", name, "plan")), advice)


def _faulty_dedications(policy: Policy, document: Document) -> Iterator[Mistake]:
    for name, upstream in policy.upstreams.items():
        owner = upstream.dedicated_to
        if owner is not None and owner not in policy.tenants:
            advice = "names a tenant that does not exist; " + (did_you_mean(owner, policy.tenants) or "add it")
            yield Mistake(*document.locate(("upstreams", name, "dedicated_to")), advice)


def _faulty_embedder(policy: Policy, document: Document) -> Iterator[Mistake]:
    name, where = policy.embedder.upstream, ("embedder", "upstream")
    if name is None:
        return
    if name not in policy.upstreams:
        yield Mistake(
            *document.locate(where), "is not under `upstreams`; " + (did_you_mean(name, policy.upstreams) or "add it")
        )
    elif policy.upstreams[name].dedicated_to:
        yield Mistake(*document.locate(where), "is dedicated to one tenant; name an upstream that all may use")
    elif "model" not in policy.embedder.model_fields_set:
        yield Mistake(*document.locate(where), "needs `model` beside it: the name under which it serves embeddings")

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kvfence.errors import ConfigError


def scan(
    file: Annotated[
        Path | None, Argument(help="Plain text, a request body, or JSON Lines of them.", show_default="stdin")
    ] = None,
    policy: Annotated[
        Path | None, Option(envvar="KVFENCE_POLICY", help="Use this policy's rules.", show_default="the built-in ones")
    ] = None,
    tenant: Annotated[str, Option(help="Use this tenant's rules.")] = "default",
    upstream: Annotated[str | None, Option(help="Use the tokenizer of this upstream.")] = None,
) -> None:
    """Show what the sanitizer would change, and why. JSON Lines get counts by rule."""
    from rich.console import Console

    from kvfence.cli.scan import display, samples
    from kvfence.policy.loader import load_policy
    from kvfence.policy.models import Policy
    from kvfence.policy.sanitizers import SanitizerFactory
    from kvfence.upstream.vocabularies import Vocabularies

    loaded = load_policy(policy) if policy else Policy()
    if tenant != "default" and tenant not in loaded.tenants:
        raise ConfigError("--tenant is not in the policy. Check the name, and give the policy with --policy.")
    if upstream and upstream not in loaded.upstreams:
        raise ConfigError("--upstream is not in the policy. Check the name, and give the policy with --policy.")
    sanitizers = SanitizerFactory(loaded)
    vocabulary = Vocabularies().of(str(upstream), loaded.upstreams[upstream].tokenizer if upstream else None)
    sanitizer = sanitizers.sanitizer(loaded.sanitize_policy_of(tenant), vocabulary)
    text = samples.decoded(_read(file, samples.MAX_INPUT_BYTES + 1))
    console = Console(highlight=False, soft_wrap=True)
    if samples.is_json_lines(text) or (file and file.suffix.lower() in (".jsonl", ".ndjson")):
        display.show_counts(console, sanitizer, samples.lines_of(text))
    else:
        display.show_one(console, sanitizer, sanitizers.descriptions, samples.one_sample(text))


def _read(file: Path | None, limit: int) -> bytes:
    if file is None or str(file) == "-":
        return sys.stdin.buffer.read(limit)
    try:
        with file.open("rb") as opened:
            return opened.read(limit)
    except OSError as error:
        raise ConfigError(f"{file} cannot be read: {error.strerror}. Name a file, or pipe the text in.") from None

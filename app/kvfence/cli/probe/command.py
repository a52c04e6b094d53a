import json
import os
from enum import StrEnum, auto
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option

from kvfence.cli.probe.results import ProbeVerdict
from kvfence.cli.probe.timing import DEFAULT_TRIALS, MAX_TRIALS
from kvfence.errors import ConfigError, KvfenceError

_EXIT_CODES = {ProbeVerdict.ISOLATED: 0, ProbeVerdict.LEAK: 1, ProbeVerdict.INCONCLUSIVE: 3}
_COULD_NOT_RUN = 2


class CheckName(StrEnum):
    PREFIX_TOKENS = auto()
    PREFIX_TIMING = auto()
    EXACT_RESPONSE = auto()
    REWORDED_RESPONSE = auto()
    PLANTED_ANSWER = auto()
    MEDIA_TIMING = auto()
    GRAMMAR_TIMING = auto()
    STREAM_SIZES = auto()
    EVICTION = auto()
    PREFIX_EVICTION = auto()
    PUBLIC_TAIL = auto()
    PUBLIC_BRANCH = auto()


def probe(
    url: Annotated[str, Option(help="An OpenAI-compatible endpoint, with or without /v1.")],
    key: Annotated[
        str | None, Option(envvar="KVFENCE_PROBE_KEY", help="One tenant's key. A bare engine needs none.")
    ] = None,
    other_key: Annotated[str | None, Option(envvar="KVFENCE_PROBE_OTHER_KEY", help="Another tenant's key.")] = None,
    model: Annotated[
        str | None, Option(help="The model to ask.", show_default="that of --prefix, or the first one listed")
    ] = None,
    api: Annotated[
        Literal["chat", "completions", "responses", "messages"] | None,
        Option(help="The API to ask.", show_default="that of --prefix, or chat"),
    ] = None,
    prefix: Annotated[
        Path | None, Option(metavar="FILE", help="A public prefix's request. Checks that only it is shared.")
    ] = None,
    only: Annotated[
        list[CheckName] | None, Option(metavar="CHECK", help="Make only this check, such as media_timing. Repeatable.")
    ] = None,
    trials: Annotated[
        int, Option(min=1, max=MAX_TRIALS, help="Timing trials, of 7 requests each. Images and schemas get 24 to 40.")
    ] = DEFAULT_TRIALS,
    prompt_tokens: Annotated[
        int | None,
        Option(
            min=100,
            max=200_000,
            help="The length of a trial's prompts.",
            show_default="the first that is reused, from 1200 to 32000",
        ),
    ] = None,
    evict: Annotated[bool, Option("--evict", help="Also flood the caches. This can empty them.")] = False,
    flood: Annotated[int, Option(min=1, max=10**6, help="The most requests in one flood.")] = 1000,
    json_file: Annotated[Path | None, Option("--json", help="Write the verdicts and raw timings here.")] = None,
    html_file: Annotated[Path | None, Option("--html", help="Write a self-contained report here.")] = None,
) -> None:
    """Test an endpoint for caches shared between keys. Exit 0 isolated, 1 leak, 2 could not run, 3 inconclusive."""
    import asyncio

    from kvfence.cli.probe import terminal
    from kvfence.cli.probe.api import APIS
    from kvfence.cli.probe.endpoint import Target
    from kvfence.cli.probe.opening import read_opening
    from kvfence.cli.probe.page import page
    from kvfence.cli.probe.run import ProbePlan

    chosen = frozenset(only or ())
    floods_responses = CheckName.EVICTION in chosen or evict
    floods_prefixes = CheckName.PREFIX_EVICTION in chosen or (evict and not chosen)
    try:
        opening = read_opening(prefix) if prefix else None
        if opening and api and api not in opening.apis:
            raise ConfigError(f"{prefix} is a request for --api {opening.apis[0]}. Leave --api out.")
        if not opening and chosen & {CheckName.PUBLIC_TAIL, CheckName.PUBLIC_BRANCH}:
            raise ConfigError("public_tail and public_branch need --prefix FILE.")
        plan = ProbePlan(
            trials, prompt_tokens, flood * floods_responses, chosen, flood * floods_prefixes, opening=opening
        )
        for path in filter(None, (json_file, html_file)):
            _require_writable(path)
        typer.echo(f"The probe sends {terminal.cost_of(plan)}.")
        usual_model, usual_api = (opening.model, opening.apis[0]) if opening else (None, "chat")
        target = Target(url, key, other_key, model or usual_model, APIS[api or usual_api])
        report = asyncio.run(terminal.run_with_progress(target, plan, "Probing", log_lines=True))
        terminal.show(report)
        _write(json_file, json.dumps(report.as_json(), indent=2) + "\n")
        _write(html_file, page(report))
    except KvfenceError as error:
        typer.echo(str(error), err=True)
        raise typer.Exit(_COULD_NOT_RUN) from None
    raise typer.Exit(_EXIT_CODES[report.verdict])


def _require_writable(path: Path) -> None:
    """Fails before any token is spent, and leaves an existing report untouched."""
    if os.path.isdir(path) or not os.access(path if os.path.exists(path) else path.parent, os.W_OK):  # noqa: PTH110, PTH112
        raise ConfigError(f"{path} cannot be written. Name a file in a folder that exists and is writable.")


def _write(path: Path | None, text: str) -> None:
    try:
        if path:
            path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"{path} cannot be written: {error.strerror}.") from None

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from kvfence.errors import ConfigError
from kvfence.policy import DEFAULT_ENTAILMENT_MODEL, DEFAULT_MODEL

if TYPE_CHECKING:
    from kvfence.cli.calibrate.rates import ScoredPair
    from kvfence.semantic.meaning.judge import Judge

MIN_PAIRS_TO_FIT, MAX_PAIRS_TO_FIT = 50, 20_000


def calibrate(
    pairs: Annotated[Path, Argument(help="JSON Lines, CSV or TSV: two questions and a label (a, b, same).")],
    model: Annotated[str, Option(help="An ONNX sentence model: a Hugging Face name or a folder.")] = DEFAULT_MODEL,
    entailment_model: Annotated[
        str, Option(help="A DeBERTa-v3 NLI model: a Hugging Face name, a folder, or null.")
    ] = DEFAULT_ENTAILMENT_MODEL,
    weights: Annotated[Path | None, Option(help="Weights from an earlier --fit.", show_default="built in")] = None,
    fit: Annotated[Path | None, Option(metavar="FILE", help="Fit weights to these pairs, and write them here.")] = None,
    max_wrong: Annotated[float, Option(min=0, max=10, help="With --fit: the wrong hits to allow, in percent.")] = 1,
) -> None:
    """Show the semantic cache's right and wrong hits on labelled pairs, and fit its weights to them."""
    from rich.console import Console
    from rich.progress import track

    from kvfence.cli.calibrate.pairs import read_pairs
    from kvfence.semantic.loading import load_embedder, load_entailment, semantic_extra
    from kvfence.semantic.meaning.weights import BUILT_IN, Weights

    labelled, console, stderr = read_pairs(pairs), Console(markup=False, highlight=False), Console(stderr=True)
    if fit:
        _require_fittable([pair.same for pair in labelled], fit)
    with semantic_extra():
        from kvfence.cli.calibrate.rates import score, show
        from kvfence.semantic.meaning.judge import Judge

        start, embedder = Weights.load(weights or BUILT_IN, "--weights"), load_embedder(model, "--model")
        entailment = None if entailment_model == "null" else load_entailment(entailment_model, "--entailment-model")
    judge = Judge(start, entailment, embedder.identity)
    if weights and start.models != judge.models:
        console.print("These weights were fitted with other models, so only a part of them is used.")
    progress = track(labelled, "Comparing", console=stderr, transient=True, disable=not stderr.is_terminal)
    scored = (score(pair, embedder, judge, in_full=bool(fit)) for pair in progress)
    show(console, scores := [one if fit else replace(one, evidence={}) for one in scored])
    if fit:
        refitted = _fit_and_save(scores, judge, max_wrong / 100, fit)
        console.print("\nWith the new weights, each pair judged by a fit that left it out:")
        show(console, refitted)
        console.print(f"Wrote {fit}. To use it, set embedder.weights in the policy to its path.", soft_wrap=True)


def _require_fittable(labels: list[bool], target: Path) -> None:
    from kvfence.semantic.meaning.weights import Weights

    if min(labels.count(True), labels.count(False)) < MIN_PAIRS_TO_FIT or len(labels) > MAX_PAIRS_TO_FIT:
        kinds = f"{MIN_PAIRS_TO_FIT} pairs that mean the same and {MIN_PAIRS_TO_FIT} that do not"
        raise ConfigError(f"--fit needs at least {kinds}, and takes at most {MAX_PAIRS_TO_FIT:,} in all.")
    if not target.parent.is_dir() or target.is_dir():
        raise ConfigError("--fit must name a file in a folder that exists.")
    if target.exists():
        Weights.load(target, "--fit must name a file that is new or holds weights. This one")


def _fit_and_save(scores: "list[ScoredPair]", judge: "Judge", max_wrong: float, target: Path) -> "list[ScoredPair]":
    from kvfence.cli.calibrate.fitting import fit

    weights, margins = fit(scores, judge.models, max_wrong, judge.weights)
    try:
        target.write_text(weights.model_dump_json(indent=1) + "\n", encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"{target} cannot be written: {error.strerror}.") from None
    return [replace(one, margin=margin) if one.evidence else one for one, margin in zip(scores, margins, strict=True)]

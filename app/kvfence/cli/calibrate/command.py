from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kvfence.policy import DEFAULT_ENTAILMENT_MODEL, DEFAULT_MODEL


def calibrate(
    pairs: Annotated[Path, Argument(help="JSON Lines, CSV or TSV: two questions and a label (a, b, same).")],
    model: Annotated[str, Option(help="An ONNX sentence model: a Hugging Face name or a folder.")] = DEFAULT_MODEL,
    entailment_model: Annotated[
        str, Option(help="A DeBERTa-v3 NLI model: a Hugging Face name, a folder, or null.")
    ] = DEFAULT_ENTAILMENT_MODEL,
) -> None:
    """Show the semantic cache's right and wrong hits on labelled pairs, by threshold."""
    from rich.console import Console
    from rich.progress import track

    from kvfence.cli.calibrate.pairs import read_pairs
    from kvfence.semantic.loading import load_embedder, load_entailment, semantic_extra

    labelled, stderr = read_pairs(pairs), Console(stderr=True)
    with semantic_extra():
        from kvfence.cli.calibrate.rates import score, show

        embedder = load_embedder(model, "--model")
        entailment = None if entailment_model == "null" else load_entailment(entailment_model, "--entailment-model")
    progress = track(labelled, "Comparing", console=stderr, transient=True, disable=not stderr.is_terminal)
    show(Console(markup=False, highlight=False), [score(pair, embedder, entailment) for pair in progress])

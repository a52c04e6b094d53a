"""`kvfence calibrate`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kvfence.errors import ConfigError
from kvfence.policy import DEFAULT_MODEL


def calibrate(
    pairs: Annotated[Path, Argument(help="JSON Lines, CSV or TSV: two questions and a label (a, b, same).")],
    model: Annotated[str, Option(help="An ONNX sentence model: a Hugging Face name or a folder.")] = DEFAULT_MODEL,
) -> None:
    """Show the semantic cache's right and wrong hits on labelled pairs, by threshold."""
    from rich.console import Console
    from rich.progress import track

    from kvfence.calibrate.display import show
    from kvfence.calibrate.pairs import read_pairs
    from kvfence.calibrate.rates import score
    from kvfence.meaning.local import LocalEmbedder

    labelled = read_pairs(pairs)
    try:
        embedder = LocalEmbedder(model)
    except ConfigError as error:
        raise ConfigError(f"The model {model} {error}.") from None
    stderr = Console(stderr=True)
    progress = track(labelled, "Comparing", console=stderr, transient=True, disable=not stderr.is_terminal)
    show(Console(markup=False, highlight=False), [score(pair, embedder) for pair in progress])

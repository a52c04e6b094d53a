"""How often the semantic cache hits on labelled pairs, beside a plain threshold on the same model.

Run as `python -m benchmarks.semantic_rates [FOLDER]`, where FOLDER has public pairs as JSON Lines.
Choose rules on DEVELOPMENT alone, or the other figures mean nothing.
"""

import argparse
from pathlib import Path

from kvfence.cli.calibrate.pairs import read_pairs
from kvfence.cli.calibrate.rates import Rates, percent, rates, score
from kvfence.policy import DEFAULT_ENTAILMENT_MODEL, DEFAULT_MODEL
from kvfence.semantic.meaning import DEFAULT_THRESHOLD
from kvfence.semantic.meaning.entailment import EntailmentModel
from kvfence.semantic.meaning.local import LocalEmbedder

DEVELOPMENT = Path(__file__).parent / "data" / "development_pairs.csv"
HELD_OUT = DEVELOPMENT.with_name("held_out_pairs.csv")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?")
    folder = parser.parse_args().folder
    public = sorted(folder.glob("*.jsonl")) if folder else []
    if folder and not public:
        parser.error(f"{folder} has no .jsonl file")
    embedder, entailment = LocalEmbedder(DEFAULT_MODEL), EntailmentModel(DEFAULT_ENTAILMENT_MODEL)
    print("Recall / wrong hits")
    for path in (DEVELOPMENT, HELD_OUT, *public):
        pairs = read_pairs(path)
        scores, rules_only = ([score(pair, embedder, model) for pair in pairs] for model in (entailment, None))
        print(f"{path.name}: {len(pairs):,} pairs, {sum(pair.same for pair in pairs):,} same")
        show("default", rates(scores, DEFAULT_THRESHOLD))
        show("  odd lines", rates(scores[::2], DEFAULT_THRESHOLD))
        show("  even lines", rates(scores[1::2], DEFAULT_THRESHOLD))
        show("threshold 0.8", rates(scores, 0.8))
        show("no entailment model", rates(rules_only, DEFAULT_THRESHOLD))
        for threshold in (DEFAULT_THRESHOLD, 0.9, 0.95):
            show(f"threshold {threshold} alone", rates(scores, threshold, second_stage=False))


def show(name: str, found: Rates) -> None:
    print(f"  {name:30}{percent(found.recall):>7} /{percent(found.wrong):>6}")


if __name__ == "__main__":
    main()

"""How often the semantic cache hits on labelled pairs, beside a plain threshold on the same model.

Run as `python -m benchmarks.semantic_rates`. Choose rules on DEVELOPMENT alone, or the public figures mean nothing.
"""

from dataclasses import replace
from pathlib import Path

from kvfence.calibrate.display import percent
from kvfence.calibrate.pairs import read_pairs
from kvfence.calibrate.rates import Rates, rates, score
from kvfence.meaning import DEFAULT_THRESHOLD
from kvfence.meaning.judge import same_question
from kvfence.meaning.local import LocalEmbedder
from kvfence.policy import DEFAULT_MODEL

PAIRS = Path(__file__).parents[2] / "shared" / "data" / "pairs"
DEVELOPMENT = Path(__file__).parent / "data" / "question_pairs.csv"


def main() -> None:
    public = sorted(PAIRS.glob("*.jsonl"))
    if not public:
        print(f"There are no public pairs in {PAIRS}.")
    embedder = LocalEmbedder(DEFAULT_MODEL)
    print("Recall / wrong hits")
    for path in (DEVELOPMENT, *public):
        pairs = read_pairs(path)
        scores = [score(pair, embedder) for pair in pairs]
        rules_only = [
            replace(one, passes=one.passes and same_question(pair.a, pair.b, None))
            for pair, one in zip(pairs, scores, strict=True)
        ]
        print(f"{path.name}: {len(pairs):,} pairs, {sum(pair.same for pair in pairs):,} same")
        show("default", rates(scores, DEFAULT_THRESHOLD))
        show("  odd lines", rates(scores[::2], DEFAULT_THRESHOLD))
        show("  even lines", rates(scores[1::2], DEFAULT_THRESHOLD))
        show("no model in the second stage", rates(rules_only, DEFAULT_THRESHOLD))
        for threshold in (DEFAULT_THRESHOLD, 0.9, 0.95):
            show(f"threshold {threshold} alone", rates(scores, threshold, second_stage=False))


def show(name: str, found: Rates) -> None:
    print(f"  {name:30}{percent(found.recall):>7} /{percent(found.wrong):>6}")


if __name__ == "__main__":
    main()

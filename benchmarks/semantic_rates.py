"""How often the semantic cache hits on labelled pairs. With --fit, it first fits the built-in weights again.

Run as `python -m benchmarks.semantic_rates [FOLDER] [--fit]`, where FOLDER has public pairs as JSON Lines. The weights
are fitted to the development pairs, and to every second line of the first 1,200 in each public file with both labels.
"""

import argparse
import statistics
import time
from dataclasses import replace
from math import inf
from pathlib import Path

from kvfence.cli.calibrate.fitting import fit
from kvfence.cli.calibrate.pairs import read_pairs
from kvfence.cli.calibrate.rates import percent, rates, score
from kvfence.policy import DEFAULT_ENTAILMENT_MODEL, DEFAULT_MODEL
from kvfence.semantic.meaning import DEFAULT_THRESHOLD
from kvfence.semantic.meaning.entailment import EntailmentModel
from kvfence.semantic.meaning.judge import Judge
from kvfence.semantic.meaning.local import LocalEmbedder
from kvfence.semantic.meaning.weights import BUILT_IN, Basis, Weights

DEVELOPMENT = Path(__file__).parent / "data" / "development_pairs.csv"
HELD_OUT = DEVELOPMENT.with_name("held_out_pairs.csv")
FITTED_LINES, MAX_WRONG = range(0, 1200, 2), 0.01


def split(folder):
    """Returns the pairs to fit to, and by name those to report on."""
    fitted, unseen = read_pairs(DEVELOPMENT), {HELD_OUT.stem: read_pairs(HELD_OUT)}
    for path in sorted(folder.glob("*.jsonl")) if folder else ():
        pairs = read_pairs(path)
        lines = FITTED_LINES if len({pair.same for pair in pairs}) == 2 else ()
        fitted += [pair for line, pair in enumerate(pairs) if line in lines]
        unseen[path.stem] = [pair for line, pair in enumerate(pairs) if line not in lines]
    return fitted, unseen


def report(name, scores, judge):
    def judged_by(*bases):
        margins = [
            judge.margin({basis: one.evidence[basis] for basis in bases if basis in one.evidence}) for one in scores
        ]
        return [
            replace(one, margin=margin) if one.evidence else one for one, margin in zip(scores, margins, strict=True)
        ]

    rows = {
        "default": rates(scores, DEFAULT_THRESHOLD),
        "threshold 0.8": rates(scores, 0.8),
        "scored as for other models": rates(judged_by(Basis.WORDING, Basis.ENTAILMENT), DEFAULT_THRESHOLD),
        "no entailment model": rates(judged_by(Basis.WORDING), DEFAULT_THRESHOLD),
        **{f"threshold {threshold} alone": rates(scores, threshold, -inf) for threshold in (0.9, 0.95)},
    }
    print(f"{name}: {len(scores):,} pairs, {sum(one.same for one in scores):,} same")
    for label, found in rows.items():
        print(f"  {label:30}{percent(found.recall):>7} /{percent(found.wrong):>6}", flush=True)


def time_candidates(pairs, scores, judge):
    seconds = []
    for pair, scored in zip(pairs, scores, strict=True):
        if scored.similarity >= DEFAULT_THRESHOLD:
            began = time.perf_counter()
            judge.same_question(pair.a, pair.b, scored.similarity)
            seconds.append(time.perf_counter() - began)
    print(
        f"  a candidate takes {statistics.mean(seconds) * 1000:.1f} ms on average, {max(seconds) * 1000:.0f} ms at most"
    )


def main(folder, refit):
    fitted, unseen = split(folder)
    embedder, entailment = LocalEmbedder(DEFAULT_MODEL), EntailmentModel(DEFAULT_ENTAILMENT_MODEL)
    judge = Judge(Weights.load(BUILT_IN, "The built-in weights"), entailment, embedder.identity)
    if refit:
        scores = [score(pair, embedder, judge, in_full=True) for pair in fitted]
        judge.weights, _ = fit(scores, judge.models, MAX_WRONG, None)
        BUILT_IN.write_text(judge.weights.model_dump_json(indent=1) + "\n", encoding="utf-8")
    print("Recall / wrong hits, on pairs that were not fitted")
    for name, pairs in unseen.items():
        report(name, scores := [score(pair, embedder, judge, in_full=True) for pair in pairs], judge)
        if name == HELD_OUT.stem:
            time_candidates(pairs, scores, judge)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--fit", dest="refit", action="store_true")
    main(**vars(parser.parse_args()))

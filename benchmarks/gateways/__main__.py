"""Run from the checkout: python -m benchmarks.gateways [TRIAL ...]. It exits with 1 if a target is missed."""

import argparse
import sys
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from benchmarks.gateways.cases import CASES
from benchmarks.gateways.chart import chart
from benchmarks.gateways.machine import split_cores
from benchmarks.gateways.report import judge, show
from benchmarks.gateways.trials import STARTERS, Trials

TRIALS = ("throughput", "latency", "agents", "streams", "tenants", "fullness", "prompt_size", "routes")
OTHERS = tuple(name for name in STARTERS if name != "kvfence")


def main():
    options = _options()
    trials = Trials(split_cores(), options.rounds, options.seconds, options.against, options.cases)
    figures = {}
    for name in options.trials or TRIALS:
        found = getattr(trials, name)()
        show(found)
        figures |= found
    if options.chart:
        options.chart.write_text(chart(figures))
    return 0 if judge(figures) else 1


def _options():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gateways")
    parser.add_argument("trials", nargs="*", metavar="TRIAL", help=f"any of {', '.join(TRIALS)}; by default all")
    parser.add_argument(
        "--against",
        type=partial(_matching, OTHERS),
        default=OTHERS,
        metavar="NAME,...",
        help=f"the contenders to run beside kvfence: any of {', '.join(OTHERS)}; by default all",
    )
    parser.add_argument(
        "--cases",
        type=partial(_matching, CASES),
        default=tuple(CASES),
        metavar="NAME,...",
        help=f"the cases of the routes trial, in which * matches any text: any of {', '.join(CASES)}; by default all",
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=4, help="of load in each round, for each contender")
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    options = parser.parse_args()
    if not set(options.trials) <= set(TRIALS):
        parser.error(f"the trials are {', '.join(TRIALS)}")
    if options.rounds < 1 or options.seconds < 3:
        parser.error("it takes at least 1 round of 3 seconds")
    if options.chart and not {"throughput", "latency", "agents"} <= set(options.trials or TRIALS):
        parser.error("--chart needs the throughput, latency and agents trials")
    return options


def _matching(names, patterns):
    """Returns the names that match any of the patterns, which commas divide. Case is ignored."""
    found = []
    for pattern in patterns.lower().split(","):
        if not (matches := [name for name in names if fnmatchcase(name.lower(), pattern)]):
            raise argparse.ArgumentTypeError(f"nothing is named '{pattern}'; --help lists the names")
        found += matches
    return tuple(dict.fromkeys(found))


sys.exit(main())

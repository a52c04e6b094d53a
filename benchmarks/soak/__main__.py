"""Run from the checkout: python -m benchmarks.soak [--requests 300000] [--redis TOPOLOGY ...] [--seed N]"""

import argparse
import sys

import uvloop

from benchmarks.soak.faults import TOPOLOGIES
from benchmarks.soak.run import MAX_REQUESTS, MIN_REQUESTS, soak


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak")
    parser.add_argument("--requests", type=int, default=300_000, help="in all, divided among the topologies")
    parser.add_argument("--redis", nargs="+", choices=TOPOLOGIES, default=list(TOPOLOGIES))
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if not MIN_REQUESTS <= options.requests <= MAX_REQUESTS:
        parser.error(f"--requests must be from {MIN_REQUESTS} to {MAX_REQUESTS}")
    problems = 0
    for number, topology in enumerate(options.redis):
        requests = len(range(number, options.requests, len(options.redis)))
        report = uvloop.run(soak(topology, requests, options.seed + number))
        print(f"{topology}: {report}\n", flush=True)
        problems += len(report.problems)
    return 1 if problems else 0


sys.exit(main())

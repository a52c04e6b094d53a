"""Run from the checkout: python -m benchmarks.soak [--requests 50000] [--seed N]"""

import argparse
import sys

import uvloop

from benchmarks.soak.run import MAX_REQUESTS, MIN_REQUESTS, soak


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak")
    parser.add_argument("--requests", type=int, default=50_000)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if not MIN_REQUESTS <= options.requests <= MAX_REQUESTS:
        parser.error(f"--requests must be from {MIN_REQUESTS} to {MAX_REQUESTS}")
    report = uvloop.run(soak(options.requests, options.seed))
    print(report)
    return 1 if report.problems else 0


sys.exit(main())

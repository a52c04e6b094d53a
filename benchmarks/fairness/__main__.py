"""Run from the checkout, on Linux: python -m benchmarks.fairness [ROW ...] [--seconds 10]"""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

from benchmarks.fairness.engine import serve
from benchmarks.fairness.rows import ROWS
from benchmarks.fairness.run import run_row
from kvfence.server.listener import bind
from tests.support.gateway import ANY_PORT

HEADINGS = ("Row", "Peak MiB", "Median hit, ms", "Worst hit", "Worst miss", "The sender got", "Problems")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fairness")
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"by default all of: {', '.join(ROWS)}")
    parser.add_argument("--seconds", type=int, default=10, help="how long an act that has no end goes on")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"no such row: {', '.join(unknown)}")
    context, listener, problems = multiprocessing.get_context("fork"), bind(ANY_PORT), 0
    engine_url = "http://{}:{}".format(*listener.getsockname())
    context.Process(target=serve, args=(listener,), daemon=True).start()
    print(f"| {' | '.join(HEADINGS)} |\n{'|---' * len(HEADINGS)}|", flush=True)
    with ProcessPoolExecutor(1, context) as offenders:
        offenders.submit(int).result()  # It forks now, before this process has an event loop.
        for name in options.rows or ROWS:
            result = run_row(name, engine_url, offenders, options.seconds)
            print(result, flush=True)
            problems += len(result.problems)
    return 1 if problems else 0


sys.exit(main())

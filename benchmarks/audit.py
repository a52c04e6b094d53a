"""The time and the peak memory of `kvfence audit verify` and `report`, on a small log and on a large one.

Run from the checkout: python -m benchmarks.audit [--records 10000000]. The large log takes 700 bytes a record.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from kvfence.telemetry.audit import AuditRecord
from kvfence.telemetry.chain import public_key_of
from kvfence.telemetry.logs import open_log
from kvfence.telemetry.reporter import Reporter

SEED, PROCESSES, TENANTS = bytes(32), 4, 200


def write_log(path, count):
    """Several processes share the file, and every third request is a hit on what the one before it stored."""
    logs, stored = [Reporter(open_log(), path, lambda: None, [SEED]) for _ in range(PROCESSES)], None
    common = {"route": "/v1/chat/completions", "model": "m", "upstream": "main", "status": 200, "ttl_seconds": 3600}
    for number in range(count):
        record = AuditRecord(tenant=f"customer-{number // 3 % TENANTS}", cache="miss", scope="tenant", **common)
        if number % 3 == 2:
            record.cache, record.stored_by = "hit", stored
        stored = record.request_id
        logs[number % PROCESSES].request(record)
    for log in logs:
        log.close()
    assert not any(log.audit.dropped for log in logs)


def measure(*arguments):
    command = [sys.executable, "-m", "kvfence", "audit", *map(str, arguments), "--key", public_key_of(SEED)]
    began, process = time.perf_counter(), subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    said, (_, status, usage) = process.stdout.read(), os.wait4(process.pid, 0)
    assert status == 0, said
    print(f"  {arguments[0]}: {time.perf_counter() - began:.0f} s, at most {usage.ru_maxrss >> 10} MiB", flush=True)


def main(records):
    for count in (records // 100, records):
        with tempfile.TemporaryDirectory() as folder:
            write_log(path := Path(folder, "audit.jsonl"), count)
            print(f"{count:,} records, {path.stat().st_size >> 20:,} MiB")
            measure("verify", path)
            measure("report", path, "--html", path.with_suffix(".html"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=10_000_000)
    main(parser.parse_args().records)

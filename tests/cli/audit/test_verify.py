import errno
import gzip
import json
import os
import random
import secrets
import time

import httpx
import orjson
import pytest
from typer.testing import CliRunner

from kvfence.cli.main import build_app
from kvfence.telemetry import sink
from kvfence.telemetry.audit import AuditLog
from kvfence.telemetry.chain import hash_of, public_key_of
from kvfence.telemetry.logs import open_log
from tests.support.gateway import base_policy, eventually, running_gateway
from tests.support.process import gateway_process

SEED = bytes(32)
KEY = public_key_of(SEED)
OLD_RECORD = b'{"event":"request","v":1,"time":"2026-12-01T10:00:00.000001Z","replica":"old:1","tenant":"a"}\n'


def verify(*arguments, key=KEY, **variables):
    result = CliRunner().invoke(
        build_app(),
        ["audit", "verify", *map(str, arguments), *(["--key", key] if key else [])],
        env=variables,
        catch_exceptions=False,
    )
    return result.exit_code, result.output


def write(log, path, count):
    """Returns once the records are in the file."""
    for number in range(count):
        log.event("note", number=number, text=(mark := f"é {secrets.token_hex(4)}"))
    while not (path.exists() and mark.encode() in path.read_bytes()):
        time.sleep(0.005)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "audit.jsonl"


@pytest.fixture
def lines(path):
    """Of two processes that share a file, with checkpoints in between."""
    logs = [AuditLog(path, open_log(), [SEED]) for _ in range(2)]
    for log in logs * 2:
        write(log, path, 2)
    for log in logs:
        log.close()
    return path.read_bytes().splitlines(keepends=True)


def verdict(path, lines, *flags):
    path.write_bytes(b"".join(lines))
    return verify(path, *flags)


def test_every_edit_removal_repeat_and_cut_is_found(path, lines):
    assert verdict(path, lines)[0] == 0
    chance = random.Random(1)
    for index, line in enumerate(lines):
        before, after, at = lines[:index], lines[index + 1 :], chance.randrange(len(line) - 1)
        flipped = line[:at] + bytes([line[at] ^ 1]) + line[at + 1 :]
        for altered in ([*before, flipped, *after], before + after, [*before, line, line, *after], before or after):
            assert verdict(path, altered)[0] == 1, index


def test_the_place_of_an_edit_or_a_swap_is_named(path, lines):
    at = next(index for index, line in enumerate(lines) if b'"number":0' in line)
    edited = [*lines[:at], lines[at].replace(b'"number":0', b'"number":7'), *lines[at + 1 :]]
    assert f"{path}:{at + 1}: this record was edited" in verdict(path, edited)[1]
    swapped = [*lines[:at], lines[at + 1], lines[at], *lines[at + 2 :]]
    assert f"{path}:{at + 2}: this record is out of order" in verdict(path, swapped)[1]


def test_a_forger_without_the_key_can_neither_mend_the_hashes_nor_close_a_chain(path, lines):
    last, forged = {}, []
    for record in map(orjson.loads, lines):
        record |= {"prev": last.get(record["chain"], "")} | ({"number": 7} if "number" in record else {})
        last[record["chain"]] = hash_of(line := orjson.dumps(record))
        forged.append(line + b"\n")
    assert "the signature is wrong" in verdict(path, forged)[1]
    assert "checkpoint was edited" in verdict(path, [lines[0].replace(b"}}", b'},"final":true}')])[1]
    added = OLD_RECORD.replace(b"old:1", orjson.loads(lines[0])["replica"].encode())
    assert verdict(path, [*lines[:4], added, *lines[4:]], "--allow-unchained")[0] == 1
    verdict(path, lines)
    assert verify(path, key=public_key_of(b"x" * 32))[0] == 1


def test_a_log_reads_however_it_was_kept(path, lines):
    text = b"".join([OLD_RECORD, b'{"event": "listening", "level": "info"}\n', b"Started.\n", *lines]).decode()
    for saved in (text.replace("\n", "\r\n").encode("utf-8-sig"), text.encode("utf-16"), text.rstrip().encode()):
        status, output = verdict(path, [saved], "--allow-unchained")
        assert (status, "Unchained records, which nothing proves: 1" in output) == (0, True)
    path.write_bytes(OLD_RECORD)
    status, output = verify(path, "--allow-unchained", key=None)
    assert (status, output.startswith("Unchained")) == (0, True)


def test_what_keeps_it_from_running_is_status_2(path, lines, tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "cut.gz").write_bytes(gzip.compress(b"".join(lines))[:-20])
    assert [verify(tmp_path / name)[0] for name in ("absent", "empty", "cut.gz", ".")] == [2] * 4
    assert [verify(path, key=key)[0] for key in (None, "nonsense")] == [2, 2]


def test_rotated_files_verify_in_any_order_and_a_lost_one_shows(path, tmp_path):
    log, rotated = AuditLog(path, open_log(), [SEED]), [tmp_path / "audit.jsonl.2.gz", tmp_path / "audit.jsonl.1"]
    for name in rotated:
        write(log, path, 3)
        path.rename(name)
    write(log, path, 3)
    rotated[0].write_bytes(gzip.compress(rotated[0].read_bytes()))
    status, output = verify(path, *rotated)
    assert (status, "Chains that go on beyond these files: 1" in output) == (0, True)
    log.close()
    assert [verify(*files)[0] for files in ([path, *rotated, path], [path, rotated[0]], rotated, [path])] == [
        0,
        1,
        1,
        1,
    ]
    assert [verify(*files, "--partial")[0] for files in ([path, rotated[0]], rotated, [path])] == [1, 0, 0]


def test_records_wait_for_a_full_disk_and_those_dropped_are_a_counted_gap(path, monkeypatch):
    monkeypatch.setattr(sink, "MAX_BACKLOG_BYTES", 5000)
    room = [700]

    def write_some(self, data):
        if not room[0]:
            raise OSError(errno.ENOSPC, "No space left on device")
        room[0] -= (written := os.write(self._descriptor, data[: room[0]]))
        return written

    monkeypatch.setattr(sink.LineSink, "_write_some", write_some)
    log = AuditLog(path, open_log(), [SEED])
    for number in range(200):
        log.event("note", number=number)
    while room[0]:
        time.sleep(0.005)
    room[0] = 10**6
    log.close()
    status, output = verify(path)
    assert (status, f"dropped, and counted: {log.dropped}\n" in output) == (0, True)
    assert path.read_text().count('"note"') == 200 - log.dropped < 200


async def test_either_secret_checks_a_rotating_gateway_and_both_check_the_fleet(path, tmp_path, upstream):
    old, new = "o" * 32, "n" * 32
    fleet = {"old": {"secret": old}, "both": {"secret": new, "previous_secret": old}, "new": {"secret": new}}
    for name, settings in fleet.items():
        async with running_gateway(
            tmp_path, base_policy(upstream.url), audit_log=tmp_path / name, **settings
        ) as gateway:
            await gateway.post()
    assert [verify(tmp_path / "both", key=None, KVFENCE_SECRET=secret)[0] for secret in (old, new)] == [0, 0]
    keys = CliRunner().invoke(
        build_app(), ["audit", "key"], env={"KVFENCE_SECRET": new, "KVFENCE_PREVIOUS_SECRET": old}
    )
    assert [
        verify(*(tmp_path / name for name in fleet), key=key)[0] for key in (keys.output, keys.output.split()[0])
    ] == [0, 1]


async def test_workers_share_a_file_that_verifies_while_they_run_and_after(path, upstream, redis_url):
    settings = {"workers": 2, "redis_url": redis_url, "secret": secrets.token_hex(32), "audit_log": path}
    with gateway_process(base_policy(upstream.url), **settings) as served:
        await eventually(lambda: len(served.events("listening")) == 2)
        async with httpx.AsyncClient(headers={"connection": "close"}) as client:
            for _ in range(20):
                await client.get(served.url + "/v1/cache")
        (key,) = served.events("audit_keys")[0]["keys"]
        assert verify(path, key=key)[0] == 0
    records = list(map(json.loads, path.read_text().splitlines()))
    assert (verify(path, key=key)[0], len({record["chain"] for record in records})) == (0, 2)


def test_added_lines_neither_date_the_files_nor_pass_as_proven(path, lines, tmp_path):
    late = b'{"event":"policy_reload","v":1,"time":"2099-01-31T23:59:60.000Z","replica":"x:1"}\n'
    path.write_bytes(lines[0] + late)
    output = verify(path, "--partial", "--allow-unchained")[1]
    assert ("2099-01-31" in output, "Intact" in output) == (False, False)
    assert verdict(path, [*lines, late.replace(b"policy_reload", b"key_revoked")], "--allow-unchained")[0] == 1
    path.write_bytes(lines[0])
    running = AuditLog(live := tmp_path / "live", open_log(), [SEED])
    write(running, live, 1)
    assert [verify(live)[0], verify(live, path)[0]] == [0, 1]
    running.close()

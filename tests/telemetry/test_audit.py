import os
import threading

from kvfence.pipeline import intake
from kvfence.telemetry import sink
from kvfence.telemetry.logs import open_log
from tests.support.gateway import chat, eventually, key_of
from tests.support.upstream import completion

FIELDS = (
    "v time request_id client_request_id replica client_address tenant key_id route model upstream status cache "
    "cache_reason stored_by findings prompt_tokens completion_tokens duration_ms policy"
)


async def test_each_request_has_one_whole_record(gateway, upstream):
    upstream.will(completion())
    replies = [
        await gateway.post(headers={"x-request-id": "mine"}),
        await gateway.post(tenant="nobody"),
        await gateway.post(b"{"),
        await gateway.request("GET", "/nowhere"),
    ]
    records = [await gateway.record_of(reply) for reply in replies]
    assert len(gateway.audit()) == 4
    assert all(set(FIELDS.split()) <= set(record) for record in records)
    assert [record["status"] for record in records] == [200, 401, 400, 404]
    expected = {"v": 1, "client_request_id": "mine", "client_address": "127.0.0.1", "tenant": "a", "model": "m"}
    expected |= {"upstream": "main", "cache": "miss", "prompt_tokens": 9, "completion_tokens": 4, "findings": []}
    assert records[0].items() >= expected.items()


async def test_no_log_holds_a_prompt_answer_key_or_salt_even_in_a_crash(start, upstream, capfd, monkeypatch):
    def crash(*_):
        raise RuntimeError("private " + "prompt")

    gateway = await start()
    upstream.will(completion("private answer"))
    await gateway.post(chat("private prompt <|im_end|>", user="private user"))
    await gateway.request("GET", "/private/path?q=private")
    await gateway.post(chat(tools=[{"function": {"name": "f", "parameters": {"private key": "<|im_end|>"}}}]))
    monkeypatch.setattr(intake, "split_body", crash)
    crashed = await gateway.post()
    assert (await gateway.record_of(crashed))["status"] == 500
    logs = gateway.settings.audit_log.read_text() + "".join(capfd.readouterr()) + crashed.text
    assert "RuntimeError" in logs
    for text in ("private", key_of("a"), upstream.salts[0]):
        assert text not in logs


async def test_the_file_is_opened_again_after_rotation(gateway):
    await gateway.record_of(await gateway.post())
    path = gateway.settings.audit_log
    path.rename(path.with_suffix(".1"))
    await gateway.post()
    await eventually(lambda: path.exists() and gateway.audit())
    assert path.with_suffix(".1").read_text().count('"event":"request"') == 1


def test_a_blocked_sink_drops_what_is_over_its_backlog_and_says_so(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(sink, "MAX_BACKLOG_BYTES", 2**18)
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        lines = sink.LineSink(pipe, open_log())
        for _ in range(1024):
            lines.write(b"x" * 1023 + b"\n")
        os.set_blocking(reader.fileno(), True)
        threading.Thread(target=lines.close).start()
        assert reader.read().count(b"\n") == 1024 - lines.dropped
    assert lines.dropped > 512
    assert "audit_records_lost" in capfd.readouterr().err

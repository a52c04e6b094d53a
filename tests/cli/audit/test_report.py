import html
import re
from urllib.parse import quote

import pytest
from typer.testing import CliRunner

from kvfence.cli.audit.prefixes import public_spans
from kvfence.cli.audit.proof import proof_times
from kvfence.cli.main import build_app
from kvfence.telemetry.audit import AuditRecord
from kvfence.telemetry.chain import public_key_of
from kvfence.telemetry.logs import open_log
from kvfence.telemetry.reporter import Reporter
from tests.support.gateway import ADMIN_KEY, CHAT, base_policy, chat, eventually, merged, running_gateway

NAME = "<script>alert(1)</script>"


@pytest.fixture
def report(tmp_path):
    def report(*arguments):
        command = ["audit", "report", *map(str, arguments), "--html", str(page := tmp_path / "report.html")]
        result = CliRunner().invoke(build_app(), command, env={"KVFENCE_SECRET": "s" * 32}, catch_exceptions=False)
        source = page.read_text() if result.exit_code < 2 else ""
        assert not re.search(r"<script|<link|src=|href=", source)
        return result.exit_code, " ".join(html.unescape(re.sub(r"<[^>]*>", " ", source)).split())

    return report


async def test_one_tenants_page_has_its_evidence_and_nothing_of_another(report, upstream, tmp_path):
    changes = {
        "upstreams": {"main": {"canary": {"interval_seconds": 0.1}}},
        "cache_policy": {NAME: {"ttl_seconds": 1234}},
    }
    policy = merged(base_policy(upstream.url, (NAME, "rival")), changes)
    async with running_gateway(tmp_path, policy, secret="s" * 32, admin_key=ADMIN_KEY) as gateway:
        stored, hit = [await gateway.post(chat(model="simulated", user="ann"), NAME) for _ in range(2)]
        for _ in range(2):
            await gateway.post(chat(model="simulated"), "rival")
        tag = (await gateway.admin("DELETE", f"/tenants/{quote(NAME, safe='')}/cache?user=ann")).json()["user_tag"]

        def chat_runs():
            return [run for run in gateway.audit("canary") if (run["route"], run["channel"]) == (CHAT, "prefix")]

        runs = await eventually(lambda: len(events := chat_runs()) > 2 and events)
    assert [(run["verdict"], run["changed"]) for run in runs[:2]] == [("isolated", True), ("isolated", False)]
    status, text = report(gateway.settings.audit_log, "--tenant", NAME)
    ids = [reply.headers["x-request-id"] for reply in (hit, stored)]
    expected = ["Intact", f"report for {NAME}", "1 of 1 hits are traced", "1,234 the tenant 2", f"user tagged {tag}"]
    assert [
        words for words in [*expected, f"main {upstream.url} prefix", "does not prove", *ids] if words not in text
    ] == []
    assert (status, "rival" in text) == (0, False)
    assert "2 of 2 hits" in report(gateway.settings.audit_log)[1]
    assert "covers 0 requests" in report(gateway.settings.audit_log, "--to", "2020-01-01")[1]
    assert report(gateway.settings.audit_log, "--from", "June")[0] == 2


def test_a_hit_of_a_wrong_or_unknown_origin_is_shown_whatever_the_order_of_records(report, tmp_path):
    log = Reporter(open_log(), path := tmp_path / "audit", lambda: None, [bytes(32)])
    for request_id, tenant, stored_by in [
        ("h1", "a", "s1"),
        ("h2", "a", "s2"),
        ("h3", "a", "gone"),
        ("s1", "a", None),
        ("s2", "b", None),
    ]:
        log.request(
            AuditRecord(
                request_id, tenant=tenant, upstream="main", cache="hit" if stored_by else "miss", stored_by=stored_by
            )
        )
    log.close()
    status, text = report(path, "--tenant", "a", "--key", public_key_of(bytes(32)))
    expected = ["1 of 3 hits are traced", "stored by another tenant", "not in these files: 1", "no canary run"]
    assert (status, [words for words in expected if words not in text]) == (1, [])
    path.write_text(path.read_text().replace('"tenant":"b"', '"tenant":"a"').replace('"duration_ms"', '"x"', 1))
    assert "Altered" in report(path, "--key", public_key_of(bytes(32)))[1]


def test_a_prefix_that_is_no_longer_reported_is_left_out_of_later_periods():
    events = [(hour * 3600, True, "agent", "digest", "m", "main", "url") for hour in (1, 2, 30)]
    found = [[span.seen / 3600 for span in public_spans(events, hour * 3600, (hour + 5) * 3600)] for hour in (0, 9, 28)]
    assert found == [[2], [], [30]]


def test_a_prefix_is_public_from_its_first_report_until_its_withdrawal_even_before_the_period():
    events = [(1, True, "old"), (2, False, "old"), (3, True, "d"), (4, True, "d"), (20, False, "d"), (21, False, "d")]
    events += [(25, True, "d"), (40, True, "late")]
    spans = public_spans([(when, is_on, "n", digest, "m", "main", "url") for when, is_on, digest in events], 10, 30)
    assert [(span.digest, span.began, span.ended) for span in spans] == [("d", 3, 20), ("d", 25, None)]


def test_a_verdict_counts_until_the_next_or_until_it_lapses_and_the_worst_model_counts():
    runs = [(-50, "m", "isolated"), (100, "n", "leaking"), (120, "n", "isolated"), (500, "m", "unverified")]
    (row,) = proof_times([(time, "main", "url", "prefix", *rest, 140) for time, *rest in runs], 0, 600)
    assert (row.runs, dict(row.seconds)) == (3, {"isolated": 300, "leaking": 20, "none": 180, "unverified": 100})

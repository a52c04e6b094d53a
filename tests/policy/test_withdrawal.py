"""What a rejected policy still takes away, and what a mistake in it must not."""

import pytest
import structlog

from kvfence.errors import ConfigError
from kvfence.policy.edit import revoke_key
from kvfence.policy.live import LivePolicy
from kvfence.policy.loader import load_policy
from tests.support.gateway import eventually

A, B, C, NEW = ("sha256:" + letter * 64 for letter in "abcd")
GOOD = f"""\
tenants:
  a:
    keys:
      - {A}
      - {{digest: "{B}", name: second}}
  b: {{keys: [{C}]}}
  keyless:
cache_policy:
  keyless: {{ttl_seconds: 5}}
"""
ALL = {"a": "ab", "b": "c", "keyless": ""}
MISTAKES = {
    "an unknown section": ("main.yaml", b"limit_polcy: {default: {}}\n"),
    "bad YAML in the same file": ("main.yaml", b"limit_policy: {default: [\n"),
    "bad YAML in another file": ("other.yaml", b"tenants:\n\tz: {\n"),
    "another file that is not UTF-8": ("other.yaml", b"# caf\xe9\n"),
}


def access_in(policy):
    return {
        name: "disabled" if account.disabled else "".join(key.id[0] for key in account.keys)
        for name, account in policy.tenants.items()
    }


@pytest.fixture
def main(tmp_path):
    (tmp_path / "main.yaml").write_text(GOOD)
    return tmp_path / "main.yaml"


@pytest.fixture
def live(main):
    return LivePolicy(main.parent, access_in, structlog.wrap_logger(structlog.ReturnLogger()))


@pytest.fixture(params=MISTAKES)
def make_a_mistake(request, tmp_path):
    def make_a_mistake():
        name, text = MISTAKES[request.param]
        with (tmp_path / name).open("ab") as file:
            file.write(text)

    return make_a_mistake


def stale(live):
    assert not any(live.poll() for _ in range(3))
    assert live.rejection
    return live.current


@pytest.mark.parametrize(
    ("old", "new", "left"),
    [
        (f"      - {A}\n", "", {**ALL, "a": "b"}),
        (f"      - {A}\n", f"      # - {A}\n", {**ALL, "a": "b"}),
        ("  b: {", "  b: {disabled: yes, ", {**ALL, "b": "disabled"}),
        (f"  b: {{keys: [{C}]}}\n", "", {"a": "ab", "keyless": ""}),
        ("  keyless:\n", "", {"a": "ab", "b": "c"}),
        (C, f"{C}, {NEW}", ALL),
        ("  keyless:\n", f"  keyless:\n  new: {{keys: [{NEW}]}}\n", ALL),
    ],
)
def test_access_is_withdrawn_and_never_granted(live, main, make_a_mistake, old, new, left):
    main.write_text(GOOD.replace(old, new))
    make_a_mistake()
    assert stale(live) == left
    assert bool(live.rejection.withdrawn) == (left != ALL)


@pytest.mark.parametrize(
    "text",
    [
        GOOD.replace("tenants:", "tenant:"),
        GOOD.replace("    keys:", "    kyes:"),
        GOOD.replace("  b:", "b:"),
        GOOD.replace("  keyless:\n", "keyless: {}\n"),
        GOOD.replace("  b:", "    b:"),
        GOOD.replace("  b: {", "  b: {disabled: maybe, "),
        GOOD.replace("  b: {", "\tb: {"),
        GOOD[: GOOD.index("name:")],
        "kind: ConfigMap\n",
        "<html>Bad gateway</html>",
    ],
)
def test_a_mistake_alone_locks_nobody_out(live, main, text):
    main.write_text(text)
    assert stale(live) == ALL


async def test_a_failed_write_that_empties_the_file_locks_nobody_out(gateway):
    gateway.settings.policy.write_text("")
    await eventually(lambda: gateway.app.policy.rejection)
    assert (await gateway.post()).status_code == 200


def test_a_deleted_file_removes_its_tenants(live, main):
    main.with_name("other.yaml").write_text("typo: 1")
    main.unlink()
    assert stale(live) == {}


def test_only_a_good_policy_gives_access_back(live, main):
    main.write_text(GOOD.replace("  b: {", "  b: {disabled: true, typo: 1, "))
    assert stale(live)["b"] == "disabled"
    since = live.rejection.since
    main.write_text("tenants: {")
    assert (stale(live)["b"], live.rejection[1:]) == ("disabled", (since, ["tenant b disabled"]))
    main.write_text(GOOD)
    assert (any(live.poll() for _ in range(3)), live.current, live.rejection) == (True, ALL, None)


def test_a_key_is_revoked_despite_a_mistake(live, main, make_a_mistake):
    make_a_mistake()
    before = main.read_text()
    assert revoke_key(main.parent, "a" * 12) == "a"
    assert main.read_text() == before.replace(f"      - {A}\n", "")
    assert stale(live) == {**ALL, "a": "b"}
    with pytest.raises(ConfigError, match="No key has that id"):
        revoke_key(main.parent, "a" * 12)


def test_a_key_among_bad_yaml_is_overwritten_and_stays_revoked_when_that_is_mended(live, main):
    main.write_text(GOOD.replace("  b:", "\tb:"))
    assert revoke_key(main, "b" * 12) is None
    assert stale(live) == {**ALL, "a": "a"}
    main.write_text(main.read_text().replace("\t", "  "))
    assert [key.digest for key in load_policy(main).tenants["a"].keys] == [A, B[:19] + "0" * 52]


def test_a_key_that_is_listed_twice_is_revoked_in_both_places(live, main):
    main.write_text(GOOD.replace(C, f"{C}, {A}"))
    revoke_key(main, A)
    assert stale(live) == {**ALL, "a": "b"}

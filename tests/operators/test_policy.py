import json

import pytest
from typer.testing import CliRunner

from kvfence.auth.keys import digest_of
from kvfence.cli.main import build_app
from kvfence.errors import ConfigError
from kvfence.policy.loader import load_policy
from kvfence.policy.models import OperatorPolicy
from kvfence.settings import load_settings

DIGEST = digest_of("a key")


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("x: {}", "role"),
        ("x: {role: owner}", "viewer"),
        ("x: {role: viewer, tenants: []}", "is empty"),
        ("x: {role: viewer, tenants: }", "is empty"),
        ("x: {role: viewer, tenant: a}", "did you mean tenants"),
        ("x: {role: admin, tenants: a}", "cannot confine"),
        ("x: {role: viewer, keys: kvf_plain}", "never the key itself"),
        (f"x: {{role: viewer, keys: '{DIGEST}'}}", "same digest as tenants.a"),
        ("admin: {role: viewer}", "audit log's name"),
    ],
)
def test_a_mistake_is_named(tmp_path, entry, words):
    (tmp_path / "policy.yaml").write_text(f"tenants: {{a: {{keys: '{DIGEST}'}}}}\noperators:\n  {entry}\n")
    with pytest.raises(ConfigError, match=f"policy.yaml:3.*{words}"):
        load_policy(tmp_path)


def test_only_a_star_is_a_wildcard():
    entry = OperatorPolicy(role="viewer", tenants=["team[12]", "why?", "a.b", "search-*"])
    own, others = ["team[12]", "why?", "a.b", "search-x/y"], ["team1", "whys", "axb", "a.bc", "Search-x", "re-search-x"]
    assert list(filter(entry.covers, own + others)) == own


@pytest.mark.parametrize(
    "text",
    [
        "tenants: {a: {}}  # ours",
        "\ufeff# ours\r\noperators:\r\n    old:\r\n        role: admin\r\n",
        "operators: {old: {role: admin}}  # ours\n",
        "operators:  # ours\n",
    ],
)
def test_keys_are_made_listed_and_revoked_in_the_files(tmp_path, text):
    (path := tmp_path / "policy.yaml").write_bytes(text.encode())

    def run(*words):
        return CliRunner().invoke(build_app(), [*words, "--policy", str(path)], catch_exceptions=False).stdout.strip()

    first = run("operator", "key", "Müller: lead", "--role", "manager", "--tenant", "*-web", "--tenant", "007")
    second = run("operator", "key", "Müller: lead", "--expires", "2090-01-01")
    for refused in (["new"], ["Müller: lead", "--role", "manager"], ["x", "--role", "admin", "--tenant", "a"]):
        with pytest.raises(ConfigError, match="--role"):
            run("operator", "key", *refused)
    run("key", "revoke", digest_of(first)[7:19])
    rights = {"role": "manager", "tenants": ["*-web", "007"], "groups": [], "key_ids": [digest_of(second)[7:19]]}
    assert json.loads(run("operator", "list", "--json"))[-1] == {"operator": "Müller: lead", **rights}
    assert "*-web, 007" in run("operator", "list")
    saved = path.read_bytes().decode()
    assert ("# ours" in saved, second in saved, saved.count("\r") in (0, saved.count("\n"))) == (True, False, True)


@pytest.mark.parametrize(
    "settings",
    [
        {"oidc_issuer": "https://login.example.com"},
        {"oidc_client_id": "kvfence"},
        {"oidc_issuer": "http://localhost.example.com", "oidc_client_id": "kvfence"},
    ],
)
def test_sign_on_needs_a_client_and_an_issuer_with_tls(settings):
    with pytest.raises(ConfigError, match="KVFENCE_OIDC_ISSUER"):
        load_settings(**settings)

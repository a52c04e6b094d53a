import inspect
import json
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from kvfence.auth.keys import digest_of
from kvfence.cli.main import main
from kvfence.cli.serve import serve
from kvfence.policy.loader import load_policy
from kvfence.settings import SECRET_SETTINGS, Settings


@pytest.fixture
def kvfence(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("KVFENCE_POLICY", raising=False)

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["kvfence", *arguments])
        with pytest.raises(SystemExit) as caught:
            main()
        output = capsys.readouterr()
        assert caught.value.code == status, output.err
        return output

    return run


@pytest.fixture
def example(tmp_path):
    return shutil.copytree(Path(__file__).parents[2] / "policies", tmp_path / "policies")


def test_version(kvfence):
    assert kvfence("--version").out == f"kvfence {version('kvfence')}\n"


def test_help_lists_the_commands_without_importing_the_gateway():
    command = [sys.executable, "-X", "importtime", "-m", "kvfence", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(name in result.stdout for name in ("demo", "serve", "init", "key"))
    assert not [name for name in ("pydantic", "fastapi", "redis") if name in result.stderr]


def test_serve_has_a_flag_for_each_setting_that_is_no_secret():
    assert set(inspect.signature(serve).parameters) == set(Settings.model_fields) - set(SECRET_SETTINGS)


def test_init_prints_the_key_whose_digest_it_writes(kvfence, tmp_path):
    key = kvfence("init", "--upstream", "http://127.0.0.1:9/v1").out.strip()
    policy = load_policy(tmp_path / "policies")
    assert policy.upstreams["main"].url == ("http://127.0.0.1:9",)
    assert [each.digest for each in policy.tenants["tenant_a"].keys] == [digest_of(key)]
    assert key not in (tmp_path / "policies" / "policy.yaml").read_text()


def test_a_key_is_made_listed_and_revoked_without_a_trace(kvfence, example):
    before = (example / "policy.yaml").read_bytes()
    key = kvfence("key", "new", "tenant_a", "--name", "ci", "--expires", "2999-06-30").out.removesuffix("\n")
    (stored,) = load_policy(example).tenants["tenant_a"].keys
    assert stored.digest == digest_of(key)
    _, row = kvfence("key", "list").out.splitlines()
    assert row.split() == [stored.id, "tenant_a", "active", "2999-06-30", "ci", "owner"]
    assert json.loads(kvfence("key", "list", "--json").out)[0]["expires"] == "2999-06-30"
    kvfence("key", "revoke", stored.id)
    assert (example / "policy.yaml").read_bytes() == before


def test_the_policy_is_named_by_a_flag_or_else_a_variable(kvfence, monkeypatch):
    for folder in ("one", "two"):
        kvfence("init", "--upstream", "http://127.0.0.1:9", folder)
    monkeypatch.setenv("KVFENCE_POLICY", "one")
    assert "the new tenant acme" in kvfence("key", "new", "acme").err
    assert "acme" in kvfence("key", "list", "--policy", "one").out
    assert "acme" not in kvfence("key", "list", "--policy", "two").out


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("init --upstream http://127.0.0.1:9", "policies already holds a policy"),
        ("init --upstream http://me:hunter2@127.0.0.1 other", "--upstream may not hold credentials"),
        ("init --upstream http://127.0.0.1:9 policies/policy.yaml/x", "policies/policy.yaml/x/policy.yaml cannot be"),
        ("key new default", "TENANT is reserved"),
        ("key new a --expires soon", "--expires must be a day"),
        ("key new a --expires 2001-01-01", "--expires is in the past"),
        ("key new a --policy absent/deeper", "absent/deeper: no such file"),
        ("key revoke hunter2", "No key has that id"),
        ("serve --listen 8080", "--listen (KVFENCE_LISTEN) is not an address"),
    ],
)
def test_a_mistake_is_one_plain_line_and_changes_nothing(kvfence, example, tmp_path, command, message):
    before = (example / "policy.yaml").read_bytes()
    output = kvfence(*command.split(), status=1)
    assert output.err.startswith(message)
    assert (output.out, output.err.count("\n"), "hunter2" in output.err) == ("", 1, False)
    assert ((example / "policy.yaml").read_bytes(), list(tmp_path.iterdir())) == (before, [example])


def test_an_admin_url_without_a_scheme_is_explained(kvfence):
    assert kvfence("status", "--url", "127.0.0.1:8081", status=1).err.startswith("--url must be a URL such as")

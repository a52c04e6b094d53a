import os
from pathlib import Path

import pytest

from kvfence.errors import ConfigError
from kvfence.settings import Settings, load_settings

SECRET = "hunter2-" * 4
REDIS = "redis://:hunter2@127.0.0.1:6379/0"


@pytest.fixture(autouse=True)
def setenv(monkeypatch):
    for name in [name for name in os.environ if name.startswith("KVFENCE_")]:
        monkeypatch.delenv(name)

    def setenv(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"KVFENCE_{name}", str(value))

    return setenv


def test_empty_and_kubernetes_variables_leave_the_defaults(setenv):
    setenv(SECRET="", SECRET_FILE="", REDIS_URL="", LISTEN="", PORT="tcp://127.0.0.1:80", SERVICE_HOST="127.0.0.1")
    settings = load_settings()
    assert (settings.policy, settings.listen) == (Path("policies"), ("127.0.0.1", 8080))
    assert (settings.redis_url, settings.audit_log, settings.max_body_bytes) == (None, None, 32 * 2**20)
    assert settings.secret != load_settings().secret


def test_a_flag_wins_over_its_variable(setenv):
    setenv(LISTEN="localhost:1", MAX_BODY_BYTES="2MiB")
    settings = load_settings(listen="localhost:2", max_body_bytes=None)
    assert (settings.listen.port, settings.max_body_bytes) == (2, 2 * 2**20)


@pytest.mark.parametrize(
    ("text", "address"), [("127.0.0.1:0", ("127.0.0.1", 0)), (":80", ("0.0.0.0", 80)), ("[::1]:8080", ("::1", 8080))]
)
def test_addresses(setenv, text, address):
    assert Settings(listen=text).listen == address
    setenv(LISTEN=Settings(listen=text).listen)
    assert load_settings().listen == address


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_secrets_come_from_files_and_stay_out_of_the_repr(setenv, tmp_path, encoding):
    for name, value in {"SECRET_FILE": SECRET, "REDIS_URL_FILE": REDIS}.items():
        (tmp_path / name).write_bytes(f"{value}\r\n".encode(encoding))
        setenv(**{name: tmp_path / name})
    settings = load_settings()
    assert (settings.secret.get_secret_value(), settings.redis_url) == (SECRET, REDIS)
    assert "hunter2" not in repr(settings)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"SECRET": "hunter2"}, "KVFENCE_SECRET must have at least 32"),
        ({"REDIS_URL": REDIS}, "KVFENCE_SECRET is required with Redis"),
        ({"REDIS_URL": "hunter2@localhost", "SECRET": SECRET}, "KVFENCE_REDIS_URL must start with redis://"),
        ({"REDIS_URL": "redis://:hunter2/x@localhost", "SECRET": SECRET}, "percent-encode"),
        ({"SECRET_FILE": SECRET}, "KVFENCE_SECRET_FILE cannot be read"),
        ({"SECRET_FILE": os.devnull}, "KVFENCE_SECRET_FILE names a file that is empty"),
        ({"SECRET_FILE": "file", "SECRET": SECRET}, "both set"),
        ({"LISTEN": "8080"}, "KVFENCE_LISTEN is not an address; write HOST:PORT"),
        ({"LISTEN": ":65536"}, "KVFENCE_LISTEN is not an address"),
        ({"MAX_BODY_BYTES": "1,000"}, "KVFENCE_MAX_BODY_BYTES is not a size"),
        ({"MAX_BODY_BYTES": "0"}, "KVFENCE_MAX_BODY_BYTES should be greater"),
    ],
)
def test_a_mistake_names_the_variable_and_never_the_secret(setenv, variables, expected):
    setenv(**variables)
    with pytest.raises(ConfigError, match=expected) as caught:
        load_settings()
    assert "hunter2" not in str(caught.value)

import queue

import pytest
import structlog
from structlog.testing import CapturingLogger

from kvfence.errors import ConfigError
from kvfence.policy.live import LivePolicy


def tenants_of(policy):
    if "explosive" in policy.tenants:
        raise RuntimeError("a secret")
    return sorted(policy.tenants)


@pytest.fixture
def logger():
    return CapturingLogger()


@pytest.fixture
def watch(logger):
    return lambda path, **options: LivePolicy(path, tenants_of, structlog.wrap_logger(logger, []), **options)


@pytest.fixture
def file(tmp_path):
    file = tmp_path / "a.yaml"
    file.write_text("tenants: {a: }")
    return file


def settle(live):
    """How many times the value was replaced."""
    return sum(live.poll() for _ in range(5))


def test_a_bad_policy_fails_at_once(watch, file):
    file.write_text("tenant: {}")
    with pytest.raises(ConfigError, match="did you mean tenants"):
        watch(file)


def test_edited_added_and_removed_files_are_adopted_once(watch, file):
    live = watch(file.parent)
    assert (settle(live), live.current) == (0, ["a"])
    file.write_text("tenants: {b: }")
    assert (settle(live), live.current) == (1, ["b"])
    file.with_name("c.yml").write_text("tenants: {c: }")
    assert (settle(live), live.current) == (1, ["b", "c"])
    file.unlink()
    assert (settle(live), live.current) == (1, ["c"])


def test_a_config_map_swap_is_adopted(watch, tmp_path):
    for version in ("old", "new"):
        (tmp_path / f"..{version}").mkdir()
        (tmp_path / f"..{version}" / "policy.yaml").write_text(f"tenants: {{{version}: }}")
    (tmp_path / "..data").symlink_to("..old")
    (tmp_path / "policy.yaml").symlink_to("..data/policy.yaml")
    live = watch(tmp_path)
    (tmp_path / "..data_tmp").symlink_to("..new")
    (tmp_path / "..data_tmp").replace(tmp_path / "..data")
    assert (settle(live), live.current) == (1, ["new"])


def test_a_file_that_is_still_growing_is_not_adopted_even_on_request(watch, file):
    live = watch(file)
    live.request_reload()
    for text in ("", "tenants:\n  b:\n", "tenants:\n  b:\n  c:\n"):
        file.write_text(text)
        assert not live.poll()
    assert (settle(live), live.current) == (1, ["b", "c"])


@pytest.mark.parametrize(
    ("text", "reason"),
    [("tenants: {", "not valid YAML"), ("tenants: {a: , explosive: }", "RuntimeError"), (None, "no such file")],
)
def test_a_bad_edit_keeps_the_old_value_and_is_logged_once(watch, file, logger, text, reason):
    live = watch(file)
    file.write_text(text) if text else file.unlink()
    assert (settle(live), live.current) == (0, ["a"])
    (call,) = logger.calls
    assert reason in call.kwargs["reason"]
    assert "a secret" not in str(call)
    file.write_text("tenants: {b: }")
    assert (settle(live), live.current) == (1, ["b"])


def test_a_request_rebuilds_unchanged_content(watch, file):
    live = watch(file)
    live.request_reload()
    assert settle(live) == 1


def test_the_thread_reports_changes_and_outlives_a_failing_callback(watch, file, logger):
    live = watch(file, poll_seconds=0.01)
    seen = queue.SimpleQueue()

    def on_change(value):
        seen.put((value, live.current))
        raise OSError

    live.start(on_change)
    for name in "bc":
        file.with_name("draft").write_text(f"tenants: {{{name}: }}")
        file.with_name("draft").replace(file)
        assert seen.get(timeout=10) == ([name], [name])
    live.stop()
    assert [call.kwargs["event"] for call in logger.calls] == ["policy_watch_failed"] * 2

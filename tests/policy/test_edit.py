from concurrent.futures import ThreadPoolExecutor

import pytest

from kvfence.errors import ConfigError
from kvfence.policy.edit import add_key, revoke_key
from kvfence.policy.loader import load_policy

DIGESTS = {"OLD": "sha256:" + "a" * 64, "MID": "sha256:" + "b" * 64, "NEW": "sha256:" + "c" * 64}
NEW = DIGESTS["NEW"]
SAVED_AS = [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]

ADDITIONS = [
    ("", 'tenants:\n  a:\n    keys:\n      - "NEW"\n'),
    ("version: 1", 'version: 1\ntenants:\n  a:\n    keys:\n      - "NEW"\n'),
    ("tenants: # none\nversion: 1\n", 'tenants: # none\n  a:\n    keys:\n      - "NEW"\nversion: 1\n'),
    ("tenants: {}\n", 'tenants: {"a": {"keys": ["NEW"]}}\n'),
    ('{"tenants": {"b": {}}}\n', '{"tenants": {"b": {}, "a": {"keys": ["NEW"]}}}\n'),
    ("tenants: {a: , b: }\n", 'tenants: {a: {"keys": ["NEW"]}, b: }\n'),
    ("tenants:\n  a: ~ # later\n", 'tenants:\n  a: # later\n    keys:\n      - "NEW"\n'),
    (
        "tenants:\n    b:\n\n# Next\nversion: 1\n",
        'tenants:\n    b:\n    a:\n        keys:\n            - "NEW"\n\n# Next\nversion: 1\n',
    ),
    ("tenants:\n  a:\n    keys: [] # none\n", 'tenants:\n  a:\n    keys: ["NEW"] # none\n'),
    ("tenants:\n  a:\n    keys: [OLD, ]\n", 'tenants:\n  a:\n    keys: [OLD, "NEW", ]\n'),
    ("tenants:\n  a:\n    keys: OLD # one\n", 'tenants:\n  a:\n    keys: [OLD, "NEW"] # one\n'),
    (
        "tenants:\n  a:\n    keys:\n    - digest: OLD\n      name: ci # why\n    # after\n  b:\n",
        'tenants:\n  a:\n    keys:\n    - digest: OLD\n      name: ci # why\n    - "NEW"\n    # after\n  b:\n',
    ),
    (
        "x-b: &b {models: m}\ntenants:\n  a:\n    <<: *b\n  b: *b\n",
        'x-b: &b {models: m}\ntenants:\n  a:\n    <<: *b\n    keys:\n      - "NEW"\n  b: *b\n',
    ),
    (
        "tenants:\n  a:\n    models: >-\n      m\n  b:\n",
        'tenants:\n  a:\n    models: >-\n      m\n    keys:\n      - "NEW"\n  b:\n',
    ),
    ("tenants: {b: }\n---\ntenants: {a: {keys: []}}\n", 'tenants: {b: }\n---\ntenants: {a: {keys: ["NEW"]}}\n'),
]
REMOVALS = [
    ("[OLD] # note\n", "[] # note\n"),
    ("[OLD, MID]\n", "[MID]\n"),
    ("[MID, {digest: OLD, name: ci}]\n", "[MID]\n"),
    ("[\n      MID, # stays, too\n      OLD\n    ]\n", "[\n      MID # stays, too\n    ]\n"),
    ("[\n      OLD,\n      MID,\n    ]\n", "[\n      MID,\n    ]\n"),
    ("OLD # note\n", "[] # note\n"),
    ("\n      # above\n      - OLD # its own\n      # below\n  b:\n", "\n      # above\n      # below\n  b:\n"),
    ("\n    - digest: OLD\n      name: a-b\n    - MID\n", "\n    - MID\n"),
    ("\n    - MID\n    -\n      digest: OLD", "\n    - MID\n"),
]


def saved(text, encoding, newline):
    for name, digest in DIGESTS.items():
        text = text.replace(name, digest)
    return ("# Café 😀\n" + text).replace("\n", newline).encode(encoding)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "policy.yaml"


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize(("before", "after"), ADDITIONS)
def test_adding_a_key_changes_nothing_else(file, before, after, form):
    file.write_bytes(saved(before, *form))
    add_key(file, "a", NEW)
    assert file.read_bytes() == saved(after, *form)


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize(("before", "after"), REMOVALS)
def test_revoking_a_key_changes_nothing_else(file, before, after, form):
    file.write_bytes(saved("tenants:\n  a:\n    keys: " + before, *form))
    assert revoke_key(file, "a" * 12) == "a"
    assert file.read_bytes() == saved("tenants:\n  a:\n    keys: " + after, *form)


@pytest.mark.parametrize("name", ["no", "123", "null", "a: b", "#c", 'd"e', "*", "<<", "é😀", "👩\u200d💻"])
def test_names_stay_text(file, name):
    file.write_text("tenants:\n  other:\n")
    assert add_key(file, name, NEW, name=name)
    assert load_policy(file).tenants[name].keys[0].name == name


def test_the_right_file_of_a_folder_is_edited(tmp_path):
    for name, text in {"1": "version: 1\n", "2": "tenants:\n  b:\n", "3": "tenants:\n  a:\n"}.items():
        (tmp_path / f"{name}.yaml").write_text(text)
    assert not add_key(tmp_path, "a", NEW)
    assert add_key(tmp_path, "c", DIGESTS["OLD"])
    holders = {file.name: sorted(load_policy(file).tenants) for file in tmp_path.iterdir()}
    assert holders == {"1.yaml": [], "2.yaml": ["b", "c"], "3.yaml": ["a"]}
    assert NEW in (tmp_path / "3.yaml").read_text()


def test_mode_and_links_are_kept(file, tmp_path):
    target = tmp_path / "target"
    target.write_text("tenants:\n")
    target.chmod(0o640)
    file.symlink_to(target)
    add_key(tmp_path, "a", NEW)
    assert (file.is_symlink(), target.stat().st_mode & 0o777, NEW in target.read_text()) == (True, 0o640, True)


@pytest.mark.parametrize(
    ("text", "mode", "cause"),
    [
        ("tenants:\n  a: &a {disabled: false}\n  b: *a\n", 0o644, "cannot be edited alone"),
        ("x-k: &k {keys: [OLD]}\ntenants:\n  a: {<<: *k}\n", 0o644, "cannot be edited alone"),
        ("tenants:\n  a: {kyes: []}\n", 0o644, "did you mean keys"),
        ("tenants:\n", 0o444, "read-only"),
    ],
)
def test_an_edit_that_cannot_be_made_exactly_leaves_the_file_alone(file, text, mode, cause):
    before = saved(text, "utf-8", "\n")
    file.write_bytes(before)
    file.chmod(mode)
    with pytest.raises(ConfigError, match=cause):
        add_key(file, "a", NEW)
    assert file.read_bytes() == before


def test_an_id_that_two_keys_share_revokes_neither(file):
    twin = NEW[:-1] + "0"
    file.write_text(f"tenants: {{a: {{keys: ['{NEW}']}}, b: {{keys: ['{twin}']}}}}")
    with pytest.raises(ConfigError, match="whole digest"):
        revoke_key(file, "c" * 12)
    assert revoke_key(file, twin) == "b"


def test_concurrent_edits_lose_no_key(file):
    file.write_text("tenants:\n")
    digests = [f"sha256:{number:064x}" for number in range(24)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add_key, [file, file.parent] * 12, ["a"] * 24, digests))
    assert sorted(key.digest for key in load_policy(file).tenants["a"].keys) == digests

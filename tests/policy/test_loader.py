import os
from datetime import UTC, datetime
from pathlib import Path

import pytest

from kvfence.apis.omissions import NEVER_FORWARDED
from kvfence.errors import ConfigError
from kvfence.policy.files import MAX_FILE_BYTES
from kvfence.policy.loader import load_policy

A, B = "sha256:" + "a" * 64, "sha256:" + "b" * 64
SECRET = "kvf_Zq3vN8xLw0TfYb7HcR2mK5dJs9GpUe1AoXi4Vt6WnBy"
TENANTS = f"tenants:\n  tenant_a:\n    keys: ['{A}']\n  tenant_b:\n    keys: ['{B}']\n"
CACHE = """\
cache_policy:
  tenant_a:
    max_entries: 10000
    ttl_seconds: 3600
    eviction: lru
  tenant_b:
    max_entries: 5000
    ttl_seconds: 900 # stricter retention SLA
    eviction: lru
"""
CLEAN = TENANTS + CACHE


@pytest.fixture
def load(tmp_path):
    def load(content, **other_files):
        for name, data in {"policy": content, **other_files}.items():
            (tmp_path / f"{name}.yaml").write_bytes(data if isinstance(data, bytes) else data.encode())
        return load_policy(tmp_path)

    return load


@pytest.fixture
def refusal(load, tmp_path):
    def refusal(content, **other_files):
        with pytest.raises(ConfigError) as caught:
            load(content, **other_files)
        return str(caught.value).replace(f"{tmp_path}/", "")

    return refusal


def test_cache_policy_loads_beside_the_file_that_defines_its_tenants(load):
    policy = load(CACHE, tenants=TENANTS)
    limits = [policy.cache_policy_of(name) for name in ("tenant_a", "tenant_b")]
    assert [(each.max_entries, each.ttl_seconds, each.eviction) for each in limits] == [
        (10000, 3600, "lru"),
        (5000, 900, "lru"),
    ]


def test_the_example_loads_and_holds_no_key():
    policy = load_policy(Path(__file__).parents[2] / "policies")
    assert policy.upstreams["main"].url == ("http://127.0.0.1:8000",)
    assert {name: tenant.keys for name, tenant in policy.tenants.items()} == {"tenant_a": (), "tenant_b": ()}


SAVED = {
    "crlf": CLEAN.replace("\n", "\r\n"),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-32": CLEAN.encode("utf-32"),
    "utf-16-be": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "capitals": CLEAN.replace("lru", "LRU").replace(A, A.upper()),
    "quoted number": CLEAN.replace("900", '"900"'),
    "underscores": CLEAN.replace("10000", "10_000"),
    "documents": f"---\n{TENANTS}---\n{CACHE}---\n",
    "string for a list": CLEAN.replace(f"['{A}']", A),
    "empty sections": CLEAN + "upstreams:\nsanitize_policy:\n",
    "merge key": "x-base: &base {eviction: lru, ttl_seconds: 1}\n" + CLEAN.replace("eviction: lru", "<<: *base"),
    "no final newline": CLEAN.rstrip(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_loads_as_the_clean_one(load, form):
    assert load(SAVED[form]).fingerprint == load(CLEAN).fingerprint


def test_the_fingerprint_follows_whatever_changes_behaviour(load):
    one, two = "  one: {url: 'http://one'}\n", "  two: {url: 'http://two'}\n"
    base = TENANTS + "cache_policy:\n  default: {ttl_seconds: 5}\n  tenant_a:"
    texts = [CLEAN, CLEAN.replace("900", "901"), f"upstreams:\n{one}{two}", f"upstreams:\n{two}{one}"]
    texts += [base, base + " {ttl_seconds: 3600}"]
    assert len({load(text).fingerprint for text in texts}) == len(texts)


def test_a_tenant_overrides_default_field_by_field(load):
    policy = load(TENANTS + "cache_policy: {default: {ttl_seconds: 5, mode: all}, tenant_a: {ttl_seconds: 3600}}")
    own, other = policy.cache_policy_of("tenant_a"), policy.cache_policy_of("tenant_b")
    assert (own.ttl_seconds, own.mode, other.ttl_seconds, other.max_entries) == (3600, "all", 5, 10_000)


def test_names_stay_text_and_entries_may_be_empty(load):
    policy = load(
        "version: 1\ntenants: {no: , 123: , 007: , null: }\nupstreams: {a: {url: 'http://a', revision: 1.10}}"
    )
    assert list(policy.tenants) == ["no", "123", "007", "null"]
    assert policy.upstreams["a"].revision == "1.10"


def test_an_emptied_list_of_models_allows_none(load):
    assert load("tenants:\n  a:\n    models:\n    # - llama\n").tenants["a"].models == ()


@pytest.mark.parametrize(
    ("written", "size"), [("256MiB", 2**28), ("256Mi", 2**28), ("1.5 GB", 1_500_000_000), ("4096", 4096)]
)
def test_sizes(load, written, size):
    assert load(f"cache_policy: {{default: {{max_bytes: {written}}}}}").cache_policy_of("a").max_bytes == size


def test_urls_lose_v1_and_hosts_their_capitals(load):
    policy = load(
        "upstreams: {a: {url: ['http://a:1/v1/', 'https://b/llm/v1', 'http://[::1]:2/']}}\n"
        "sanitize_policy: {default: {media_hosts: '*.Example.COM'}}"
    )
    assert policy.upstreams["a"].url == ("http://a:1", "https://b/llm", "http://[::1]:2")
    assert policy.sanitize_policy_of("a").media_hosts == ("*.example.com",)


@pytest.mark.parametrize(
    ("written", "moment"),
    [
        ("2027-06-30", datetime(2027, 7, 1, tzinfo=UTC)),
        ("2027-06-30 12:00:00", datetime(2027, 6, 30, 12, tzinfo=UTC)),
        ("2027-06-30T12:00:00+02:00", datetime(2027, 6, 30, 10, tzinfo=UTC)),
    ],
)
def test_expiry(load, written, moment):
    policy = load(f"tenants: {{a: {{keys: [{{digest: '{A}', expires: {written}}}]}}}}")
    assert policy.tenants["a"].keys[0].expires == moment


def test_a_folder_skips_hidden_empty_and_other_files(load, tmp_path):
    (tmp_path / ".#policy.yaml").symlink_to("nowhere")
    (tmp_path / "policy.yaml.bak").write_text(CLEAN)
    (tmp_path / "more.yml").write_text("version: 1\ntenants: {tenant_c: }")
    policy = load("version: 1\n" + CLEAN, empty="", notes="# nothing yet\n")
    assert sorted(policy.tenants) == ["tenant_a", "tenant_b", "tenant_c"]


BOMB = "x-0: &a0 [a, a]\n" + "".join(f"x-{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(30))
MISTAKES = [
    (CLEAN.replace("ttl_seconds: 900", "ttl_secs: 900"), ":13: cache_policy.tenant_b.ttl_secs", "mean ttl_seconds?"),
    (CLEAN.replace("cache_policy", "cache-policy"), ":6: cache-policy", "mean cache_policy?"),
    (CLEAN + "    colour: red", ":15: cache_policy.tenant_b.colour", "use one of max_entries,"),
    (CLEAN + "    eviction: lfu", ":15: cache_policy.tenant_b.eviction", "duplicate of the one at policy.yaml:14"),
    (CLEAN + "  tenant_bb: {}", ":15: cache_policy.tenant_bb", "mean tenant_b?"),
    (CLEAN.replace(B, A), ":5: tenants.tenant_b.keys[0]", "same digest as tenants.tenant_a.keys[0] at policy.yaml:3"),
    (CLEAN.replace("900", "-1"), ":13: cache_policy.tenant_b.ttl_seconds", "greater than or equal to 1"),
    (CLEAN.replace("900", "9" * 30), ":13:", "less than or equal to"),
    (CLEAN.replace("900", "15m"), ":13:", "whole number"),
    (CLEAN.replace("900", ""), ":13:", "has no value"),
    (CLEAN.replace("5000", "5.000"), ":12:", "whole number"),
    (CLEAN + "    max_bytes: 1,000,000", ":15:", "is not a size"),
    (CLEAN.replace("    max_entries: 5000", "\tmax_entries: 5000"), ":12:", "spaces, not tabs"),
    (CLEAN.replace("    max_entries: 5000", "\xa0\xa0\xa0\xa0max_entries: 5000"), ":13:", "no-break"),
    ("tenants:\n  default:", ":2: tenants.default", "reserved"),
    ("tenants:\n  a:\n    models: [*]", ":3:", "quote a value that starts with *"),
    ("tenants:\n  a:\n    models: x, y", ":3:", "as a list"),
    (f"tenants:\n  a:\n    keys:\n    - {{digest: '{A}', expires: 01/02/2027}}", ":4:", "such as 2027-06-30"),
    (f"tenants:\n  a:\n    keys:\n    - {{digest: '{A}', expiry: 2027-01-02}}", ":4:", "mean expires?"),
    ("tenants: [a, b]", ":1: tenants", "`name: value` pairs"),
    ("upstreams:\n  a:", ":2: upstreams.a", "needs `url`"),
    ("upstreams:\n  a:\n    url: localhost:8000", ":3:", "such as http://127.0.0.1:8000"),
    ("upstreams:\n  a:\n    url: http://a/v1/chat/completions", ":3:", "after /v1"),
    ("upstreams:\n  a:\n    url: http://a\n    timeouts: {idle_seconds: nan}", ":4:", "finite"),
    ("upstreams:\n  a:\n    url: http://a\n    revision: !env REVISION", ":4:", "tag"),
    ("sanitize_policy:\n  default:\n    media_hosts: [https://a.example/]", ":3:", "drop any scheme"),
    ("- a", ":1:", "is not a policy"),
    ("tenants:\n  a: {<<: 3}", ":2:", "alias of a mapping"),
    ("tenants: &a\n  b: *a", ":1:", "an alias holds itself"),
    (BOMB, ":", "aliases expand"),
    ("tenants:\n" + "- " * 100_000, ":2:", "nests deeper"),
    (f"```yaml\n{CLEAN}```", ":1:", "Markdown fence"),
    ("tenants:\n  # é\x00", ":2:", "U+0000"),
    ("tenants:\n  café:".encode("latin-1"), ":2:", "save the file as UTF-8"),
]


@pytest.mark.parametrize(("content", "where", "fix"), MISTAKES, ids=[fix for *_, fix in MISTAKES])
def test_a_mistake_names_the_file_the_line_and_the_fix(refusal, content, where, fix):
    message = refusal(content)
    assert message.startswith("policy.yaml" + where)
    assert fix in message


def test_fields_that_undo_isolation_cannot_be_admitted(refusal, load):
    for field in NEVER_FORWARDED:
        assert f"cannot admit {field}," in refusal(f"sanitize_policy: {{default: {{extra_fields: [{field}]}}}}")
    policy = load("sanitize_policy: {default: {extra_fields: priority}}")
    assert policy.sanitize_policy_of("a").extra_fields == ("priority",)


def test_a_duplicate_across_files_names_both(refusal):
    message = refusal(CLEAN, second="tenants:\n  tenant_b:\n")
    assert message.startswith("second.yaml:2: tenants.tenant_b is a duplicate of the one at policy.yaml:4")


def test_mistakes_are_reported_together_in_order_and_capped(refusal):
    message = refusal(CLEAN.replace("900", "-1").replace("3600", "x") + "  nobody:\n")
    assert [line.split(":")[1] for line in message.splitlines()] == ["9", "13", "15"]
    flood = refusal("cache_policy:\n" + "".join(f"  t{n}:\n" for n in range(50)))
    assert flood.splitlines()[20:] == ["and 30 more mistakes."]


@pytest.mark.parametrize(
    "content",
    [
        f"tenants: {{a: {{keys: [{SECRET}]}}}}",
        f"tenants: {{a: {{keys: [{{{SECRET}}}]}}}}",
        f"tenants: {{a: {SECRET}}}",
        f"tenants: {{{SECRET}: }}",
        f"tenants: {{a: {{keys: ['{SECRET}]}}}}",
        f"cache_policy: {{{SECRET}: {{eviction: {SECRET}}}}}",
        f"upstreams: {{a: {{url: 'http://user:{SECRET}@a'}}}}",
        f"upstreams: {{a: {{url: 'http://a:{SECRET}'}}}}",
        f"upstreams: {{a: {{url: 'http://a', api_key_env: {SECRET}}}}}",
    ],
)
def test_a_pasted_secret_is_refused_and_not_repeated(refusal, content):
    assert SECRET[4:14] not in refusal(content)


def test_what_cannot_be_read_says_why(tmp_path):
    with pytest.raises(ConfigError, match=r"no such file or folder.*kvfence init"):
        load_policy(tmp_path / "absent")
    with pytest.raises(ConfigError, match=r"holds no \*\.yaml"):
        load_policy(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ConfigError, match="is a pipe"):
        load_policy(tmp_path / "pipe")
    with (tmp_path / "large").open("wb") as large:
        large.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(ConfigError, match="is over 32 MiB"):
        load_policy(tmp_path / "large")

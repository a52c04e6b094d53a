import json
import re

import pytest
import yaml

from kvfence.apis.call import parse_call
from kvfence.apis.openings import followed_by
from kvfence.apis.registry import APIS
from kvfence.errors import ConfigError
from kvfence.policy.live import LivePolicy
from kvfence.policy.loader import load_policy
from kvfence.telemetry.logs import open_log

pytestmark = pytest.mark.usefixtures("_finders_shared")

SYSTEM, USER = {"role": "system", "content": "Secret words é"}, {"role": "user", "content": "a"}
BODY = {"model": "m", "messages": [SYSTEM]}
IMAGE = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]}
PINNED = {"sanitize_policy": {"default": {"system_prompt": "Be kind."}}}


@pytest.fixture
def written(tmp_path):
    def written(body=BODY, entry=None, **sections):
        (tmp_path / "p.json").write_bytes(body if isinstance(body, bytes) else json.dumps(body).encode())
        policy = {"public_prefixes": {"p": {"request": "p.json", **(entry or {})}}, **sections}
        (tmp_path / "policy.yaml").write_text(yaml.safe_dump(policy))
        return tmp_path

    return written


@pytest.mark.parametrize(
    ("body", "entry", "sections", "words"),
    [
        (BODY, {"request": "gone.json"}, {}, "gone.json, which cannot be read"),
        (BODY, {"request": "."}, {}, "is not a plain file"),
        (b'{"model": "m",\n"messages": [}', {}, {}, "p.json, which is refused: The body is not valid JSON"),
        (b"\xff\xff\xff", {}, {}, "p.json, which is not text"),
        pytest.param(b" " * (2 * 2**20 + 1), {}, {}, "p.json, which is over 2 MiB", id="large"),
        ({"messages": [SYSTEM]}, {}, {}, "p.json, which has no model"),
        ({**BODY, "messages": 7}, {}, {}, "p.json, which is refused: 'messages'"),
        ({**BODY, "messages": [SYSTEM, IMAGE]}, {}, {}, "p.json, which has media at 'messages[1]"),
        ({**BODY, "chat_template": "x"}, {}, {}, "p.json, which is refused: 'chat_template'"),
        ({"model": "m", "prompt": ["a", "b"]}, {"route": "/v1/completions"}, {}, "has a batch of prompts"),
        ({**BODY, "new": 1}, {}, {"sanitize_policy": {"default": {"unknown_fields": "reject"}}}, "field 'new'"),
        (BODY, {}, {"sanitize_policy": {"default": {"max_prompt_chars": 5}}}, "p.json, which is refused"),
        (BODY, {"sanitize_policy": "default"}, PINNED, "Send no system or developer message"),
        (BODY, {"route": "/v1/embeddings"}, {}, "public_prefixes.p.route should be"),
        (BODY, {"sanitize_policy": "nobody"}, {}, "names a tenant that does not exist"),
        (BODY, {"plan": "pr"}, {"plans": {"pro": {}}}, "did you mean pro?"),
        (BODY, {"request": None, "models": "m"}, PINNED, "needs `request`"),
        (BODY, {"request": None, "models": "m", "sanitize_policy": "default"}, {}, "pin no system_prompt"),
        (BODY, {}, {"public_prefixes": {f"p{n}": {"request": "p.json"} for n in range(65)}}, "at most 64"),
    ],
)
def test_a_mistake_is_named_with_its_place_and_quotes_no_prompt(written, body, entry, sections, words):
    with pytest.raises(ConfigError, match=r"policy\.yaml:\d+: public_prefixes") as raised:
        load_policy(written(body, entry, **sections))
    assert (words in str(raised.value), "Secret" in str(raised.value)) == (True, False), raised.value


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it_is_the_same_prefix(written, encoding):
    saved = json.dumps(BODY, indent=2, ensure_ascii=False).replace("\n", "\r\n").encode(encoding)
    assert load_policy(written(saved)).fingerprint == load_policy(written()).fingerprint


def test_a_pinned_prompt_is_published_only_where_the_entry_names_its_rules(written):
    plans = {"plans": {"pro": {"sanitize_policy": {"system_prompt": "Be brief."}}}}
    found = []
    for entry in ({}, {"sanitize_policy": "default"}, {"plan": "pro"}):
        policy = load_policy(written({"model": "m"}, entry, **PINNED, **plans))
        found.append(policy.rules_for(policy.public_prefixes["p"]).system_prompt)
    assert found == [None, "Be kind.", "Be brief."]


@pytest.mark.parametrize(
    ("route", "body", "asked"),
    [
        ("chat/completions", {"messages": [SYSTEM], "n": 3}, {"messages": [SYSTEM, USER], "max_tokens": 1}),
        ("chat/completions", {"messages": [USER, SYSTEM]}, {"messages": [USER, SYSTEM], "max_tokens": 1}),
        ("completions", {"prompt": [1, 2], "max_tokens": 9, "echo": True}, {"prompt": [1, 2], "max_tokens": 1}),
        ("responses", {"instructions": "x"}, {"instructions": "x", "input": [USER], "max_output_tokens": 1}),
        ("responses", {"input": "x", "user": "ann"}, {"input": "x", "max_output_tokens": 1}),
        ("responses", {"input": (parts := [{"role": "user", "content": [{"type": "input_text", "text": "x"}]}])},
         {"input": parts, "max_output_tokens": 1}),
        ("messages", {"system": "x", "messages": []}, {"system": "x", "messages": [USER], "max_tokens": 1}),
    ],
)  # fmt: skip
def test_the_request_asks_for_one_token_and_the_canary_can_go_on_from_it(written, route, body, asked):
    api = APIS[f"/v1/{route}"]
    policy = load_policy(written({"model": "m", "stream": True, **body}, {"route": api.route}))
    request = policy.public_prefixes["p"].body
    assert request == {"model": "m", **asked}
    longer = json.dumps(followed_by(api, request, "q z"))
    assert parse_call(api, longer.encode()).content.unknown == []
    assert 'q z"' in longer or "2, 113, 122]" in longer
    assert not re.search(r'"user"(?!.*"system").*"user"', longer)


def test_the_request_file_is_watched_even_while_it_is_rejected(written, tmp_path):
    live = LivePolicy(written(), lambda policy: policy, open_log())
    first, file = live.current.fingerprint, tmp_path / "p.json"
    assert [live.poll(), live.poll()] == [False, False]
    file.unlink()
    assert ([live.poll(), live.poll()], "p.json" in live.rejection.reason) == ([False, False], True)
    file.write_text(json.dumps({**BODY, "model": "other"}))
    assert [live.poll(), live.poll(), live.poll(), live.poll()] == [False, True, False, False]
    assert (live.current.public_prefixes["p"].body["model"], live.current.fingerprint == first) == ("other", False)

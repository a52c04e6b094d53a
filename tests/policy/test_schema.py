import json
import re
from pathlib import Path

import jsonschema
import pytest
import yaml

from kvfence.policy.schema import policy_schema

ROOT = Path(__file__).parents[2]


def test_the_published_schema_is_the_generated_one():
    assert json.loads((ROOT / "docs" / "policy.schema.json").read_text()) == policy_schema()


def test_every_example_in_the_manual_fits_it():
    pages = [page.read_text() for page in (ROOT / "docs").glob("*.md")]
    texts = [*(block for page in pages for block in re.findall(r"```yaml\n(.*?)```", page, re.DOTALL))]
    texts += [path.read_text() for path in (ROOT / "policies").glob("*.yaml")]
    examples = [json.loads(json.dumps(yaml.safe_load(text), default=str)) for text in texts]
    policies = [
        example for example in examples if isinstance(example, dict) and example.keys() & policy_schema()["properties"]
    ]
    assert len(policies) > 5
    for policy in policies:
        jsonschema.validate(policy, policy_schema())


@pytest.mark.parametrize(
    "policy",
    [
        {"cache_policy": {"a": {"ttl_secs": 1}}},
        {"cache_policy": {"a": {"ttl_seconds": -1}}},
        {"upstreams": {"main": {"url": "http://x", "engine": "vlm"}}},
        {"tenants": {"a": {"keys": ["kvf_a-raw-key"]}}},
    ],
)
def test_it_catches_mistakes(policy):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(policy, policy_schema())

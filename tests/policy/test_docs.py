import re
from pathlib import Path

from kvfence.apis.omissions import NEVER_FORWARDED
from kvfence.policy import models
from kvfence.policy.loader import load_policy

PAGE = (Path(__file__).parents[2] / "docs" / "policy.md").read_text(encoding="utf-8")


def test_the_example_loads(tmp_path):
    (tmp_path / "policy.yaml").write_text(re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1])
    assert load_policy(tmp_path).cache_policy_of("tenant_b").ttl_seconds == 900


def test_every_field_and_every_refused_extra_field_is_named():
    fields = {name for model in models.Frozen.__subclasses__() for name in model.model_fields}
    assert (fields | NEVER_FORWARDED) - set(re.findall(r"\w+", PAGE)) == set()

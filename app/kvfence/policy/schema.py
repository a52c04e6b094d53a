"""The policy's JSON Schema, for editors. `python -m kvfence.policy.schema` prints it."""

import json
from typing import Any

from kvfence.apis.engines import AUTO, ENGINES
from kvfence.policy.models import Policy

Schema = dict[str, Any]
_BOUNDS = {"ge": "minimum", "le": "maximum", "gt": "exclusiveMinimum"}


def policy_schema() -> Schema:
    """Returns the models' schema, extended with the short forms that the loader also accepts."""
    schema = Policy.model_json_schema()
    models = schema["$defs"]
    for model in (schema, *models.values()):
        model.pop("description", None)
        model["properties"] = {name: _with_short_forms(name, field) for name, field in model["properties"].items()}
    models["UpstreamPolicy"]["properties"]["engine"]["enum"] = [AUTO, *ENGINES]
    for name in ("ApiKey", "KeyDigest"):
        models[name] = {"anyOf": [{"type": "string", "pattern": "^sha256:[0-9a-fA-F]{64}$"}, models[name]]}
    for name in ("TenantPolicy", "Plan", "CachePolicy", "SanitizePolicy", "LimitPolicy", "Limits"):
        models[name]["type"] = ["object", "null"]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "patternProperties": {"^x-": {}}}


def _with_short_forms(name: str, field: Schema) -> Schema:
    field.pop("title", None)
    for form in (field, *field.get("anyOf", ())):
        # Pydantic leaves a bound under its own name when a validator stands in between.
        form.update({keyword: form.pop(bound) for bound, keyword in _BOUNDS.items() if bound in form})
    if name == "expires":
        return {"type": ["string", "null"]}
    if name == "max_bytes":
        return {"type": ["string", "integer"], "default": "256MiB"}
    if name in ("canary", "semantic"):
        return {"anyOf": [{"type": "boolean"}, *field["anyOf"]]}
    if field.get("type") == "array":
        return {"anyOf": [field, field["items"], {"type": "null"}]}
    return field


if __name__ == "__main__":
    print(json.dumps(policy_schema(), indent=2))

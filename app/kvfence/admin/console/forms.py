"""What the console's forms send, and how a refusal of it is put beside its field."""

import re
from types import MappingProxyType
from typing import Literal

from pydantic import ConfigDict

from kvfence.admin.inputs import AdminInput, invalid, validated
from kvfence.apis.content import Json
from kvfence.cache.erasing import EraseQuery
from kvfence.errors import RequestError
from kvfence.policy.models import Limits

LIMITS = tuple(Limits.model_fields)
_NO_MODEL = "none"
_AT_ONCE = ("add", "issue", "rights", "resume", "check")
_OWN_WORDS = MappingProxyType(
    {
        "tenant_not_found": "There is no such tenant.",
        "tenant_exists": "A tenant has this name already.",
        "key_not_found": "The tenant no longer has that key.",
    }
)


class ActionForm(AdminInput):
    model_config = ConfigDict(str_strip_whitespace=True)

    action: Literal["add", "plan", "suspend", "resume", "issue", "rights", "revoke", "erase", "remove", "check"]
    id: str
    """The tenant's name. For a check, it is the upstream's."""
    confirmed: bool = False
    plan: str = ""
    what: Literal["tenant", "user", "request_id"] | None = None
    target: str = ""
    key_id: str = ""
    name: str = ""
    expires: str = ""
    user: str = ""
    role: str = ""
    models: str = ""
    requests_per_minute: str = ""
    tokens_per_minute: str = ""
    tokens_per_month: str = ""
    cost_per_month: str = ""
    max_concurrency: str = ""

    @property
    def needs_confirmation(self) -> bool:
        return not (self.confirmed or self.action in _AT_ONCE)

    @property
    def erase_query(self) -> EraseQuery:
        """A narrow erase whose field was left empty is refused, and never widened."""
        return validated(EraseQuery, {} if self.what == "tenant" else {self.what or "user": self.target})

    def key_changes(self, shown: Json) -> Json:
        """Returns, as a merge patch, the key's fields that differ from what the form showed."""
        changes = {name: typed or None for name, text in shown.items() if (typed := getattr(self, name)) != text}
        if "user" in changes:
            changes["role"] = self.role or None
        if changes.get("models"):
            changes["models"] = _models_in(self.models)
        limits = {name: changes.pop(name) for name in LIMITS if name in changes}
        return changes | ({"limit_policy": limits} if limits else {})

    def fault_in(self, error: RequestError) -> Json:
        """Returns the field that is at fault, if one is, and what to say."""
        field = re.sub(r"^limit_policy\.|\[\d+\]$", "", error.param or "")
        if self.action == "erase" and field:
            field = "target"
        elif error.code == "tenant_exists":
            field = "id"
        return {"field": field, "message": in_own_words(error)}


def _models_in(text: str) -> list[str]:
    if not (models := [model.strip() for model in text.split(",") if model.strip()]):
        raise invalid("models", f"must name a model, or be {_NO_MODEL}")
    return [] if models == [_NO_MODEL] else models


def key_fields(key: Json | None = None) -> dict[str, str]:
    """Returns what a key's form shows. A role that merely follows from `user` is left empty."""
    key = key or {}
    is_implied = key.get("role") == ("member" if key.get("user") else "owner")
    texts = {name: key.get(name) for name in ("name", "expires", "user")}
    models = None if key.get("models") is None else ", ".join(key["models"]) or _NO_MODEL
    texts |= {"role": None if is_implied else key.get("role"), "models": models}
    texts |= {name: key.get("limit_policy", {}).get(name) for name in LIMITS}
    return {name: str(text or "") for name, text in texts.items()}


def in_own_words(error: RequestError) -> str:
    """The API names a field as its JSON does, and points to its own routes."""
    return _OWN_WORDS.get(error.code) or error.message.replace(f"'{error.param}'", "This", 1)

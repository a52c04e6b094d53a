"""Where the outcome of a form is shown."""

import time

from kvfence.admin.console.pages import HOME, url_of
from kvfence.admin.console.submissions import Outcome
from kvfence.apis.content import Json
from kvfence.auth.directory import TenantDirectory
from kvfence.auth.registration import split_subject

LONGEST_ACTION_SECONDS = 600


def place_of(outcome: Outcome, outcome_id: str, directory: TenantDirectory) -> str | tuple[str, Json]:
    """Returns a template and its view, or the URL of the page that had the form."""
    form, has_failed = outcome.form, outcome.stage == "failed"
    if outcome.stage == "begun":
        return _working(outcome)
    if form.action == "check":
        return f"{HOME}?form={outcome_id}"
    if form.action == "add" and has_failed:
        return url_of("tenants", form=outcome_id)
    tenant = directory.find(form.id, keep=False)
    if tenant and tenant.subject != outcome.premise:
        tenant = None
    if "receipt" in outcome.details:
        return "receipt", {"tenant": tenant}
    if tenant is None:
        directory.require_complete()
        gone = "gone", {"incarnation": split_subject(outcome.premise)[1]}
        return gone if _has_gone(outcome, directory) else _working(outcome)
    key_id = outcome.details["key"]["id"] if "key" in outcome.details else form.key_id
    key = next((one for one in tenant.api_keys() if one.id == key_id), None)
    if "key" in outcome.details:
        return "new_key", {"is_live": key is not None}
    if outcome.stage == "unconfirmed" and (key or not key_id):
        return "confirm", {"tenant": tenant, "key": key}
    if form.action == "rights" and has_failed and key:
        return url_of("key", id=form.id, key=key_id, form=outcome_id)
    return url_of("tenant", id=form.id, form=outcome_id)


def _working(outcome: Outcome) -> tuple[str, Json]:
    return "working", {"is_overdue": time.time() > outcome.at + LONGEST_ACTION_SECONDS}


def _has_gone(outcome: Outcome, directory: TenantDirectory) -> bool:
    """Otherwise this process has yet to hear of the tenant."""
    last = directory.last_holders().get(outcome.form.id)
    is_known = last is not None and (last.subject == outcome.premise or last.began_at > outcome.at)
    return is_known or not outcome.premise

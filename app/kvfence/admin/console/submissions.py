"""Carries out each form at most once, and keeps what came of it for as long as the session lasts."""

import hashlib
import secrets
import time
from typing import Literal, NamedTuple

from fastapi import Request

from kvfence.admin.access import decide
from kvfence.admin.console.actions import ROUTE_OF, Actions
from kvfence.admin.console.forms import ActionForm
from kvfence.admin.guard import operator_of
from kvfence.admin.inputs import form_of, validated
from kvfence.admin.notes import Subject
from kvfence.admin.sessions import Sessions, forged_form, require_own_page
from kvfence.apis.content import Json
from kvfence.auth.operators import Operator
from kvfence.errors import RequestError


class Outcome(NamedTuple):
    stage: Literal["unconfirmed", "begun", "failed", "done"]
    form: ActionForm
    at: float
    premise: str
    """The tenant that it concerns, as `Actions.premise_of` gives it for a plain form."""
    details: Json
    """The token that confirms it, the fault, or what the action returned."""


class Submissions:
    """A form's token has a random part, and the premise on which its page was made. Only its session can use it."""

    def __init__(self, sessions: Sessions, actions: Actions) -> None:
        self._sessions, self._notes, self._actions = sessions, sessions.notes, actions

    def token(self, request: Request, action: str, name: str, key_id: str = "") -> str:
        return self._token(request, self._actions.premise_of(action, name, key_id))

    async def submit(self, request: Request) -> str:
        """Returns the id of the outcome. A repeat gets the first one's id, and does nothing."""
        require_own_page(request)
        fields = await form_of(request)
        token = fields.pop("form_token", "")
        if (content := self._sessions.content_of(self._purpose(request), token)) is None:
            raise forged_form()
        form, by = validated(ActionForm, fields), operator_of(request)
        if refusal := decide(by, ROUTE_OF[form.action], form.id):
            raise refusal
        if form.needs_confirmation:
            return await self._ask(request, form, content["premise"])
        subject = self._subject(request, "outcome", outcome_id := _id_of(token, form))
        if await self._notes.claim(subject, self._note("begun", form, {})):
            await self._notes.post(subject, await self._carry_out(form, content["premise"], by))
        return outcome_id

    async def outcome(self, request: Request) -> Outcome | None:
        """Returns the one that the query's `form` names."""
        outcome_id = request.query_params.get("form")
        for kind in ("outcome", "question") if outcome_id else ():
            if note := await self._notes.read(self._subject(request, kind, outcome_id or "")):
                return Outcome(note["stage"], ActionForm(**note["form"]), note["at"], note["premise"], note["details"])
        return None

    async def _ask(self, request: Request, form: ActionForm, premise: str) -> str:
        """The question has the id that its answer will have, so going back to it shows the result."""
        token = self._token(request, premise)
        try:
            self._actions.check(form, premise)
            note = self._note("unconfirmed", form, {"token": token})
        except RequestError as error:
            note = self._failure(form, error)
        await self._notes.post(self._subject(request, "question", outcome_id := _id_of(token, form)), note)
        return outcome_id

    async def _carry_out(self, form: ActionForm, premise: str, by: Operator) -> Json:
        try:
            self._actions.check(form, premise)
            return self._note("done", form, await self._actions.perform(form, by)) | {"is_final": True}
        except RequestError as error:
            return self._failure(form, error)

    def _failure(self, form: ActionForm, error: RequestError) -> Json:
        details = {**form.fault_in(error), "code": error.code, "status": error.status}
        return self._note("failed", form, details) | {"is_final": True}

    def _note(self, stage: str, form: ActionForm, details: Json) -> Json:
        fields, premise = form.model_dump(exclude_unset=True), self._actions.premise_of("erase", form.id)
        return {"stage": stage, "form": fields, "at": time.time(), "premise": premise, "details": details}

    def _token(self, request: Request, premise: str) -> str:
        return self._sessions.new_token(self._purpose(request), {"once": secrets.token_hex(8), "premise": premise})

    def _purpose(self, request: Request) -> str:
        session = self._sessions.in_cookie(request)
        return f"form {session and session.id}"

    def _subject(self, request: Request, kind: str, outcome_id: str) -> Subject:
        return self._purpose(request), kind, outcome_id


def _id_of(token: str, form: ActionForm) -> str:
    """A browser may bring a page back as it was. Its form, filled in anew, asks for another action."""
    return hashlib.sha256(f"{token} {form.model_dump_json(exclude={'confirmed'})}".encode()).hexdigest()[:32]

"""Finds out who sent a request to the admin port, and puts it to `decide`."""

import hmac
from collections.abc import Callable
from typing import TYPE_CHECKING

from fastapi import Request
from starlette.types import Scope

from kvfence.admin.access import METRICS, are_metrics_open, decide
from kvfence.admin.sessions import Sessions
from kvfence.apis.content import Json
from kvfence.auth.directory import credential_in
from kvfence.auth.keys import digest_of
from kvfence.auth.operators import Operator, Person, admin_key_holder, operator_in_groups, operator_with_key
from kvfence.auth.tokens import looks_like_a_token
from kvfence.errors import admin_api_off
from kvfence.policy.models import Policy

if TYPE_CHECKING:
    from kvfence.admin.sign_on import SignOn
    from kvfence.registry.registry import Registry

OPERATOR = "kvfence.operator"
"""Where the request's scope keeps its operator."""
_ALWAYS_ON = ("/", "/openapi.json", "/console/console.css")


class Guard:
    """A *proof* is what a credential has shown: the admin key, a key's digest, or a person and their groups.

    A session holds its proof and not its role, so the policy in force always has the last word.
    """

    def __init__(
        self,
        policy: Callable[[], Policy],
        admin_key: str,
        sessions: Sessions,
        sign_on: "SignOn | None",
        registry: "Registry | None",
    ) -> None:
        self._registry = registry
        self._policy, self._admin_key, self._sessions = policy, admin_key, sessions
        self.sign_on = sign_on

    async def admit(self, request: Request) -> Operator | None:
        """Raises the refusal of a request that may not go on."""
        path, policy = request.scope["route"].path_format, self._policy()
        route = f"{request.method} {path}"
        if route == METRICS and are_metrics_open(policy):
            return None
        request.scope[OPERATOR] = None
        if not (self._admin_key or policy.operators or self.sign_on or path in _ALWAYS_ON):
            raise admin_api_off()
        # A browser sends its cookie unasked, so that opens only the console, whose forms carry a token too.
        if is_console(request.scope):
            proof, tenant = await self._sessions.proof_of(request), request.query_params.get("id", "")
        else:
            proof, tenant = await self._proof_in_headers(request), request.path_params.get("id", "")
        operator = request.scope[OPERATOR] = self.operator_with(proof)
        if refusal := decide(operator, route, tenant):
            raise refusal
        if self._registry and operator and route != METRICS and path not in _ALWAYS_ON:
            await self._registry.catch_up()  # The operator's last write may have gone to another process.
        return operator

    def proof_of_key(self, key: str) -> Json:
        is_admin_key = self._admin_key and hmac.compare_digest(key.strip().encode(), self._admin_key.encode())
        return {"admin": True} if is_admin_key else {"digest": digest_of(key.strip())}

    def operator_with(self, proof: Json | None) -> Operator | None:
        if proof is None:
            return None
        if "admin" in proof:
            return admin_key_holder()
        if "digest" in proof:
            return operator_with_key(self._policy().operators, proof["digest"])
        return operator_in_groups(self._policy().operators, Person(*proof["person"]), proof["groups"])

    async def _proof_in_headers(self, request: Request) -> Json | None:
        if not (credential := credential_in(request.headers)):
            return None
        proof = self.proof_of_key(credential)
        if self.sign_on and looks_like_a_token(credential) and not self.operator_with(proof):
            return await self.sign_on.proof_of_token(credential)
        return proof


def is_console(scope: Scope) -> bool:
    return str(scope["path"]).split("/")[1:2] == ["console"]


def operator_of(request: Request) -> Operator:
    """For a route whose rule needs a role."""
    operator: Operator = request.scope[OPERATOR]
    return operator

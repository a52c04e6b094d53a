"""Sign-in. A session is a signed cookie, so any worker or replica accepts it, and a new admin key ends them all."""

import hmac
import secrets
import time

from fastapi import Request, Response

from kvfence.auth.keys import Keyring, mac
from kvfence.errors import RequestError

SESSION_SECONDS = 8 * 3600


class Sessions:
    def __init__(self, keyring: Keyring, admin_key: str) -> None:
        """An empty key opens nothing."""
        self.is_possible = bool(admin_key)
        self._admin_key = admin_key
        self._key = mac(keyring.derive("console"), admin_key.encode())
        # Cookies ignore the port, so two consoles on one host need two names.
        self.cookie = "kvfence_" + self._signature("name", "")[:8]

    def is_admin_key(self, given: str) -> bool:
        return self.is_possible and hmac.compare_digest(given.strip().encode(), self._admin_key.encode())

    def new_token(self, purpose: str) -> str:
        claim = f"{int(time.time()) + SESSION_SECONDS}.{secrets.token_hex(8)}"
        return f"{claim}.{self._signature(purpose, claim)}"

    def is_valid(self, purpose: str, token: str) -> bool:
        claim, _, signature = token.rpartition(".")
        is_ours = hmac.compare_digest(signature.encode(), self._signature(purpose, claim).encode())
        return self.is_possible and is_ours and time.time() < int(claim.partition(".")[0])

    def is_signed_in(self, request: Request) -> bool:
        return self.is_valid("session", request.cookies.get(self.cookie, ""))

    def sign_in(self, request: Request, response: Response) -> None:
        # Behind a proxy that ends TLS, only the browser's Origin shows it.
        is_secure = request.url.scheme == "https" or request.headers.get("origin", "").startswith("https:")
        token = self.new_token("session")
        response.set_cookie(
            self.cookie, token, SESSION_SECONDS, path="/console", secure=is_secure, httponly=True, samesite="strict"
        )

    def sign_out(self, response: Response) -> None:
        response.delete_cookie(self.cookie, path="/console")

    def form_token(self, request: Request) -> str:
        return self._signature("form", request.cookies.get(self.cookie, ""))

    def require_own_form(self, request: Request, token: str) -> None:
        """SameSite does not stop a page on another port or subdomain, so each form also carries a token."""
        is_own = request.headers.get("sec-fetch-site", "same-origin") in ("same-origin", "none")
        if not (is_own and hmac.compare_digest(token.encode(), self.form_token(request).encode())):
            raise RequestError(403, "forged_form", "This form is not from your session's page. Nothing was changed.")

    def _signature(self, purpose: str, claim: str) -> str:
        return mac(self._key, purpose.encode(), claim.encode()).hex()

"""API keys are 256 random bits, so a plain hash is enough to keep them out of the policy."""

import hashlib
import secrets


def new_api_key() -> str:
    return "kvf_" + secrets.token_urlsafe(32)


def digest_of(api_key: str) -> str:
    return "sha256:" + hashlib.sha256(api_key.encode()).hexdigest()

"""An issuer's public keys: cached, refreshed as they rotate, and kept through an outage."""

import threading
import time
from concurrent.futures import Future
from pathlib import Path

import httpx
import jwt
import orjson

from kvfence.errors import ConfigError

FRESH_SECONDS = 300
COOLDOWN_SECONDS = 5
FETCH_SECONDS = 5
MAX_BYTES = 2**20


class KeySet:
    """One issuer's keys, safe to share between threads. `source` is a URL or a file's path."""

    def __init__(self, source: str, is_file: bool) -> None:
        self.keys: list[jwt.PyJWK] = []
        self.failure: str | None = None
        self._source = source
        self._is_file = is_file
        self._stale_at = self._next_attempt = 0.0
        self._refreshing: Future[None] | None = None
        self._lock = threading.Lock()

    def matching(self, key_id: object) -> list[jwt.PyJWK]:
        return [key for key in self.keys if key_id is None or key.key_id in (key_id, None)]

    def refresh_for(self, key_id: object) -> Future[None] | None:
        """Starts a refresh if one is due, and returns it if the caller should wait for it."""
        known, now = bool(self.matching(key_id)), time.monotonic()
        if known and now < self._stale_at:
            return None
        with self._lock:
            if self._refreshing is None and now >= self._next_attempt:
                self._refreshing = Future()
                self._refreshing.set_running_or_notify_cancel()
                threading.Thread(
                    target=self._refresh, args=[self._refreshing], name="kvfence-jwks", daemon=True
                ).start()
            # While the provider is down, a token whose key is cached does not wait for it.
            return None if known and self.failure else self._refreshing

    def load(self) -> None:
        """Reads the keys, blocking the thread. On failure the previous keys stay."""
        try:
            self.keys = _signing_keys(self._read())
            self._stale_at, self.failure = time.monotonic() + FRESH_SECONDS, None
        except (
            OSError,
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
            httpx.HTTPError,
            httpx.InvalidURL,
        ) as error:
            self.failure = type(error).__name__

    def _refresh(self, done: Future[None]) -> None:
        had_keys = bool(self.keys)
        try:
            self.load()
        finally:
            with self._lock:
                is_first_load = self.keys and not had_keys
                self._refreshing, self._next_attempt = None, 0 if is_first_load else time.monotonic() + COOLDOWN_SECONDS
            done.set_result(None)

    def _read(self) -> bytes:
        if self._is_file:
            with Path(self._source).open("rb") as file:
                return file.read(MAX_BYTES)
        body, deadline = b"", time.monotonic() + FETCH_SECONDS
        with httpx.stream("GET", self._source, timeout=FETCH_SECONDS) as reply:
            for chunk in reply.raise_for_status().iter_bytes():
                body += chunk
                if len(body) > MAX_BYTES or time.monotonic() > deadline:
                    raise ValueError("too large or too slow")
        return body


def _signing_keys(document: bytes) -> list[jwt.PyJWK]:
    keys = []
    for entry in orjson.loads(document.decode("utf-8-sig"))["keys"]:
        # A symmetric key in a public document would let anyone sign.
        if entry.get("use", "sig") == "sig" and entry.get("kty") != "oct":
            try:
                keys.append(jwt.PyJWK({name: value for name, value in entry.items() if name != "d"}))
            except jwt.PyJWTError:
                continue
    return keys


class KeySets:
    """The key sets by source. They outlast policy reloads, so that a reload during an outage loses no keys."""

    def __init__(self) -> None:
        self._by_source: dict[tuple[str, bool], KeySet] = {}

    def of(self, url: str | None, file: str | None) -> KeySet:
        source = (file or url or "", file is not None)
        keys = self._by_source.setdefault(source, KeySet(*source))
        if file is not None:
            keys.load()
            if keys.failure or not keys.keys:
                raise ConfigError(
                    f"jwks_file {file} is missing, or holds no public key. It must be a JSON Web Key Set."
                )
        return keys

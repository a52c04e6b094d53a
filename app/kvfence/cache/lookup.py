"""The caching rule: which requests may use the cache, which stored answers are served, and which answers are stored.

An answer is stored if its request does not bypass the cache (`why_bypass`), the client does not say `no-store`, the
answer could be assembled and has no flaw (`why_not_stored`), and it fits (`Lookup.on_answer`).
"""

from collections.abc import Callable, Mapping, Sequence
from enum import StrEnum

from msgspec import Struct

from kvfence.apis.base import MAX_ANSWER_BYTES
from kvfence.apis.call import ApiCall
from kvfence.apis.content import Json
from kvfence.auth.erasures import request_target
from kvfence.auth.scope import Scope
from kvfence.cache.seal import Entry
from kvfence.errors import BadRequestError
from kvfence.resources.memory import MemoryLease
from kvfence.sanitize.sanitizer import Sanitizer
from kvfence.store.contract import Origin, ReadResult, VectorRecord, WriteResult

_RANDOM_SEED = -1
"""To vLLM and llama.cpp, this seed means no seed."""


class CacheOutcome(StrEnum):
    HIT = "hit"
    MISS = "miss"
    REQUEST = "request"
    """The request's own `Cache-Control` ruled out a stored answer."""
    BYPASS = "bypass"


class CacheReason(StrEnum):
    # Why it was a hit, though the request was new.
    SEMANTIC = "semantic"
    COLLAPSED = "collapsed"
    # Why the cache was bypassed.
    DISABLED = "disabled"
    SAMPLED = "sampled"
    NO_USER = "no_user"
    REMOTE_MEDIA = "remote_media"
    FINDINGS = "findings"
    # Why a lookup missed.
    PARTIAL = "partial"
    BROKEN_SEAL = "broken_seal"
    STORE_UNAVAILABLE = "store_unavailable"
    # Why an answer was not kept.
    NO_STORE = "no_store"
    INCOMPLETE = "incomplete"
    EMPTY = "empty"
    UNJOINED = "unjoined"
    MALFORMED = "malformed"
    TOO_LARGE = "too_large"
    UNSAFE_ANSWER = "unsafe_answer"
    NOT_WRITTEN = "not_written"


def cache_status(outcome: CacheOutcome, reason: CacheReason | None) -> str:
    if reason is CacheReason.COLLAPSED:
        return "kvfence; fwd=miss; collapsed"
    if outcome is CacheOutcome.HIT:
        return "kvfence; hit; detail=semantic" if reason is CacheReason.SEMANTIC else "kvfence; hit"
    return f"kvfence; fwd=bypass; detail={reason}" if outcome is CacheOutcome.BYPASS else f"kvfence; fwd={outcome}"


class CacheControl(Struct, frozen=True):
    no_cache: bool = False
    no_store: bool = False
    only_if_cached: bool = False
    max_age: float = float("inf")

    @classmethod
    def parse(cls, header: str | None) -> "CacheControl":
        if not header:
            return cls()
        pairs = [directive.partition("=") for directive in header.lower().split(",")]
        names = {name.strip() for name, _, _ in pairs}
        ages = [value.strip().strip('"') for name, _, value in pairs if name.strip() == "max-age"]
        if not all(age.isascii() and age.isdigit() for age in ages):
            raise BadRequestError("invalid_header", "Cache-Control's max-age must be a whole number of seconds.")
        max_age = min(map(float, ages), default=float("inf"))
        return cls("no-cache" in names, "no-store" in names, "only-if-cached" in names, max_age)


def why_bypass(scope: Scope, has_findings: bool, call: ApiCall | None = None) -> CacheReason | None:
    """A gRPC request has no `call`, so only the first three reasons apply to it."""
    if has_findings:
        return CacheReason.FINDINGS
    if not (scope.policy.max_entries and scope.policy.max_bytes):
        return CacheReason.DISABLED
    if scope.is_unshared:
        return CacheReason.NO_USER
    if call and any(media.fetched for media in call.content.media):
        return CacheReason.REMOTE_MEDIA
    return CacheReason.SAMPLED if call and not _mode_admits(scope.policy.mode, call) else None


def _mode_admits(mode: str, call: ApiCall) -> bool:
    if mode == "all" or not call.api.generates or call.body.get("seed", _RANDOM_SEED) != _RANDOM_SEED:
        return True
    temperature = call.body.get("temperature")
    return mode == "unsampled" if temperature is None else temperature == 0


def why_not_stored(
    call: ApiCall, sanitizer: Sanitizer, answer: Json, sent: Json, will_store: bool
) -> CacheReason | None:
    """An answer that will not be stored anyway is spared the last two checks, which are costly."""
    if not call.api.is_complete(answer, sent):
        return CacheReason.INCOMPLETE
    if not call.api.has_content(answer):
        return CacheReason.EMPTY
    if not will_store:
        return None
    if not call.api.is_well_formed(answer):
        return CacheReason.MALFORMED
    return why_unsafe(sanitizer, call.api.generated_texts(answer))


def why_unsafe(sanitizer: Sanitizer, texts: list[str]) -> CacheReason | None:
    return None if sanitizer.is_clean_answer(texts) else CacheReason.UNSAFE_ANSWER


class Lookup:
    """One request's state in the cache. Only the `on_` methods change it, and they are listed in their order."""

    def __init__(
        self,
        scope: Scope,
        ids: Sequence[str],
        control: CacheControl,
        bypass: CacheReason | None,
        memory: MemoryLease | None = None,
    ) -> None:
        """`ids` has an entry id for each unit of the request, such as each input of a batch."""
        self.scope, self.ids, self.control, self.memory = scope, ids, control, memory
        self.outcome = (
            CacheOutcome.BYPASS if bypass else CacheOutcome.REQUEST if control.no_cache else CacheOutcome.MISS
        )
        self.will_store = not (bypass or control.no_store)
        self.generation = b""
        self._erased_at = self._salt_erased_at = 0
        self.entries: dict[int, Entry] = {}
        self.stored_by: str | None = None
        self.make_vector_record: Callable[[float], VectorRecord] | None = None
        self.evicted, self.waited_seconds = 0, 0.0
        self.met_broken_seal = self._awaits_answer = False
        self._reason = bypass

    @property
    def reason(self) -> CacheReason | None:
        return self._reason or (CacheReason.INCOMPLETE if self._awaits_answer else None)

    @property
    def is_hit(self) -> bool:
        return self.outcome is CacheOutcome.HIT

    @property
    def needs_upstream(self) -> bool:
        return not (self.is_hit or self.control.only_if_cached)

    @property
    def ids_to_read(self) -> Sequence[str]:
        return self.ids if self.outcome is CacheOutcome.MISS else ()

    @property
    def missing(self) -> list[int]:
        return [index for index in range(len(self.ids)) if index not in self.entries]

    @property
    def lease(self) -> str:
        """Names the answer that this request would store, for identical requests to wait on."""
        if not self.will_store:
            return ""
        return self.ids[0] if len(self.ids) == 1 else self.scope.entry_id(b"lease", "".join(self.ids).encode())

    def engine_salt(self, now: float) -> str:
        """Returns the salt from before any erase that has come since the lookup."""
        return self.scope.engine_salt(self.generation, now, self._salt_erased_at)

    def origin(self, request_id: str) -> Origin:
        return Origin(self._targets(request_id, self.scope.users), self._erased_at)

    def on_read(self, read: ReadResult, opened: Mapping[int, Entry | None], now: float) -> None:
        """`opened` has the entry of each unit that was found, or None where its seal was broken."""
        self.entries = {}
        # A request that waits reads again, but an erase meanwhile must still keep it from writing.
        if not self.generation:
            self.generation, self._salt_erased_at = read.generation, self.scope.salt_erased_at
            self._erased_at = self.scope.erasures.last_of(self.scope.users)
        if self.outcome is CacheOutcome.BYPASS:
            return
        self._reason = None
        self._keep_fresh(opened, now)
        if len(self.entries) == len(self.ids):
            self._become_hit()
        else:
            self._reason = self._reason or self._why_missed(read.reachable)

    def on_waited(self, seconds: float) -> None:
        """The request has waited for an identical one."""
        self.waited_seconds = seconds
        if self.is_hit:
            self._reason = CacheReason.COLLAPSED

    def on_embedded(self, make_vector_record: Callable[[float], VectorRecord]) -> None:
        """The semantic cache wants a record stored beside the answer, made for the time of writing."""
        self.make_vector_record = make_vector_record

    def on_semantic_read(self, read: ReadResult, opened: Mapping[int, Entry | None], now: float) -> None:
        """The entry of a question that means the same has been read."""
        if read.generation == self.generation:
            self._keep_fresh(opened, now)
        if self.entries:
            self._become_hit(CacheReason.SEMANTIC)
        elif not read.reachable:
            self._reason = CacheReason.STORE_UNAVAILABLE

    def on_forward(self) -> None:
        self._awaits_answer = self.will_store

    def on_answer(self, payloads: Sequence[bytes], flaw: CacheReason | None) -> bool:
        """Returns whether to store the answers to the missing units."""
        if not self.will_store:
            return False
        if not flaw and max(map(len, payloads)) > min(MAX_ANSWER_BYTES, self.scope.policy.max_bytes):
            flaw = CacheReason.TOO_LARGE
        self._reason = flaw or self._reason
        return flaw is None

    def on_write(self, written: WriteResult) -> None:
        self.evicted, self._awaits_answer = written.evicted, False
        if not written.stored:
            self._reason = self._reason or CacheReason.NOT_WRITTEN

    def take_entries(self) -> dict[int, Entry]:
        """Lets go of them, since a client may be slow to take its reply, and only that is counted in its memory."""
        entries, self.entries = self.entries, {}
        return entries

    def _become_hit(self, reason: CacheReason | None = None) -> None:
        self.outcome, self._reason = CacheOutcome.HIT, reason
        self.stored_by = min(self.entries.values(), key=lambda entry: entry.written).stored_by

    def _keep_fresh(self, opened: Mapping[int, Entry | None], now: float) -> None:
        for index, entry in opened.items():
            if entry is None:
                self._reason, self.met_broken_seal = CacheReason.BROKEN_SEAL, True
            # The store's word on expiry and erases is not trusted: someone may have put an old entry back.
            elif entry.age(now) < self.scope.policy.ttl_seconds and not self._is_erased(entry):
                if entry.age(now) < self.control.max_age:
                    self.entries[index] = entry
                else:
                    self.outcome = CacheOutcome.REQUEST

    def _is_erased(self, entry: Entry) -> bool:
        erasures, written = self.scope.erasures, round(entry.written * 1000)
        if written >= erasures.latest:
            return written < erasures.last_of()
        return written < erasures.last_of(self._targets(entry.stored_by, entry.users))

    def _targets(self, request_id: str, users: tuple[str, ...]) -> tuple[str, ...]:
        return request_target(self.scope.tenant.subject, request_id), *users

    def _why_missed(self, is_reachable: bool) -> CacheReason | None:
        if not is_reachable:
            return CacheReason.STORE_UNAVAILABLE
        if self.control.no_store:
            return CacheReason.NO_STORE
        return CacheReason.PARTIAL if self.entries else None

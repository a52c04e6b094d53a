"""What is known of one channel of a model on a route, and the rules by which that changes. It does no I/O."""

from dataclasses import dataclass, replace

from kvfence.apis.base import Api
from kvfence.apis.registry import APIS
from kvfence.errors import UpstreamError
from kvfence.upstream.canary.check import Hints
from kvfence.upstream.canary.sharing import CanaryFinding
from kvfence.upstream.canary.verdict import Channel, Instrument, State, Verdict, failed_verdict
from kvfence.upstream.canary.watch import Sight
from kvfence.upstream.public.prefix import PreparedPrefix

FIRST_API = APIS["/v1/chat/completions"]
RETRY_SECONDS = 5
"""How soon a check is made again after a leak, a failure or an erratic result."""
LOOK_SECONDS = 4
TRUSTED_SECONDS = 15
"""A process that has no proof of its own takes another's at its word only if it was borne out this recently."""
REPEATS = 3
"""So many weak results in a row withdraw a proof."""
_CHALLENGE_SHARE = 0.02
"""The part of the engine's time that strangers' calls may take between checks."""

UNCHECKED = Verdict(State.UNVERIFIED, "its canary has no verdict yet", is_weak=True)


@dataclass
class CanaryTarget:
    """All times are Unix times."""

    model: str
    api: Api
    channel: Channel
    prefix: PreparedPrefix | None = None
    """The one that the public channel is tested with."""
    finding: CanaryFinding | None = None
    failure: UpstreamError | None = None
    """Why the last check or look did not finish. That says nothing of isolation."""
    progress: Verdict | None = None
    """What a first check has found so far."""
    doubted_at: float = 0
    """A proof that has not been borne out since then is suspended."""
    used_at: float = 0
    proven_at: float = 0
    asked_at: float | None = None
    """When an operator asked for a check, until one that began later has ended in any process."""
    is_gone: bool = False
    """Whether the engine no longer has the model."""
    why_distrusted: str | None = None
    """While it is set, every verdict but a leak is overruled, whichever process found it."""
    _check_by: float | None = None
    _not_before: float = 0
    _looked_at: float = 0
    _weak_results: int = 0
    _saw_sharing: bool = False

    @property
    def key(self) -> tuple[str, str, Channel]:
        return self.model, self.api.route, self.channel

    @property
    def standing(self) -> Verdict | None:
        """A leak stands through any doubt."""
        if self.finding and (self.finding.seen_at > self.doubted_at or self.finding.verdict.state is State.LEAKING):
            return self.finding.verdict
        return None

    @property
    def verdict(self) -> Verdict | None:
        return self.standing or (failed_verdict(self.failure) if self.failure else None)

    def hints(self, model_words: int = 0) -> Hints:
        """After a doubt, only the length at which reuse was seen is taken over."""
        words = self.finding.verdict.words if self.finding else 0
        return Hints(words if self.prefix else words or model_words, self.standing)

    @property
    def state(self) -> State | None:
        return verdict.state if (verdict := self.verdict) else None

    @property
    def is_pending(self) -> bool:
        """Whether a request does well to wait, since a verdict will come as soon as the engine answers."""
        return not self.standing and (not self.failure or self.failure.never_sent or self.finding is not None)

    @property
    def is_shown(self) -> bool:
        """Few engines have every route, so one that fails counts only once somebody has asked for it."""
        return not self.is_gone and bool(self.finding or self.used_at or self.api is FIRST_API)

    @property
    def sets_replica_state(self) -> bool:
        """Without its proof, a public prefix is merely not read."""
        if self.channel is Channel.PUBLIC:
            return self.state is State.LEAKING
        return self.channel is Channel.PREFIX and self.api.generates and self.is_shown

    @property
    def shows_sharing(self) -> bool:
        """Whether a stranger has reused a prompt, and no check has cleared the engine since."""
        is_prompt = self.channel in (Channel.PREFIX, Channel.PUBLIC) and self.api.generates
        return is_prompt and (self._saw_sharing or self.state is State.LEAKING)

    @property
    def is_failing(self) -> bool:
        """A route that has never worked may only be one that the engine lacks, unless the engine says it is down."""
        failure = self.failure
        if failure is None or not self.sets_replica_state:
            return False
        return failure.is_outage or (failure.status >= 500 and self.finding is not None)

    def doubt(self, now: float) -> None:
        """The engine may have been replaced."""
        self.doubted_at, self._not_before = now, 0
        if self.state is State.LEAKING:
            self._check_by = now

    def distrust(self, reason: str | None, now: float) -> None:
        """The overruled finding is dated now, so that it also replaces the proof that processes share."""
        self.why_distrusted, self.progress = reason, None
        if reason is None:
            self.doubt(now)
        elif self.finding and self.finding.verdict.state is not State.LEAKING:
            self._take(CanaryFinding(self.finding.verdict.overruled(reason), now, now, now))
        self.check_again(now)

    def hurry(self) -> None:
        self._not_before = 0

    def check_again(self, now: float) -> None:
        self._check_by, self._not_before = now, 0

    @property
    def checked_at(self) -> float:
        """When the check behind the verdict was made, or 0."""
        if self.failure and not self.standing:
            return self._looked_at
        return self.finding.checked_at if self.finding else 0

    def ask(self, at: float) -> None:
        self.asked_at = at
        self.on_checked(self.finding.checked_at if self.finding else 0)

    def on_checked(self, began: float) -> None:
        if self.asked_at is not None and began >= self.asked_at:
            self.asked_at = None

    def needs_check(self, now: float, interval: float) -> bool:
        return now >= self.due_at(interval)

    def due_at(self, interval: float) -> float:
        if self.asked_at is not None:
            return 0
        if self.finding is None or not (self.standing or self.finding.verdict.watch):
            return self._not_before
        verdict = self.finding.verdict
        # The clock never says `LEAKING`, but a proof that it has withdrawn is as likely to be mended.
        was_lost = self.proven_at and not verdict.is_proof and verdict.instrument is Instrument.CLOCK
        is_unsettled = verdict.state is State.LEAKING or verdict.is_unsettled or was_lost
        due = self.finding.checked_at + (min(RETRY_SECONDS, interval) if is_unsettled else interval)
        return max(self._not_before, min(due, self._check_by or due))

    def needs_look(self, now: float) -> bool:
        if not (self.finding and self.finding.verdict.watch):
            return False
        may_retry = now >= self._not_before
        if not self.standing:
            return may_retry and self._check_by is None
        last = max(self.finding.seen_at, self._looked_at)
        return (self.used_at > last - LOOK_SECONDS and now >= last + LOOK_SECONDS) or (may_retry and bool(self.failure))

    def needs_challenge(self, now: float) -> bool:
        """Whether the next look should include a stranger, whose call the engine has to compute."""
        assert self.finding
        assert self.finding.verdict.watch
        due = self.finding.challenged_at + self.finding.verdict.watch.miss_seconds / _CHALLENGE_SHARE
        return bool(self.failure) or not self.standing or now >= due

    def on_verdict(self, verdict: Verdict, began: float, now: float, interval: float) -> None:
        """Only evidence withdraws a proof.

        A leak ends with a proof, with plugins that contain it, or with a restart after which nothing is reused.
        """
        standing, verdict = self.standing, verdict.overruled(self.why_distrusted)
        self.failure, self.progress = None, None
        self._wait(began, now, interval)
        was_leaking = standing is not None and standing.state is State.LEAKING
        if was_leaking and verdict.state is State.UNVERIFIED and not verdict.is_contained:
            assert self.finding
            if not (verdict.grown_at and self.doubted_at > self.finding.checked_at):
                self._not_before = now + interval if verdict.grown_at else self._not_before
                return
        if standing and standing.is_proof and verdict.is_weak and verdict.state is not standing.state:
            self._weak_results += 1
            if self._weak_results < REPEATS:
                self._check_by = now
                return
        # A proof is only as new as its first call, and a leak is as new as its last.
        at = now if verdict.state is State.LEAKING else began
        self._take(CanaryFinding(verdict, at, at, at))

    def on_sight(self, sight: Sight, began: float, was_challenge: bool) -> None:
        assert self.finding
        self.failure, self._looked_at = None, began
        if not self.finding.verdict.watch:
            return None  # The proof was withdrawn during the look.
        self._saw_sharing |= sight is Sight.SHARED
        # By the clock, load alone can hide the owner's hits.
        if sight is Sight.SHARED or (sight is Sight.LOST and self.finding.verdict.instrument is Instrument.COUNT):
            self.doubted_at = max(self.doubted_at, began)
        if sight is not Sight.HELD and not self.standing:
            return self.check_again(began)
        if sight is Sight.LOST:
            self._check_by = began
            return None
        challenged_at = began if was_challenge or sight is Sight.COLD else self.finding.challenged_at
        self.finding = replace(self.finding, seen_at=began, challenged_at=challenged_at)

    def on_failure(self, error: UpstreamError, began: float, now: float, interval: float) -> None:
        self.failure, self.progress, self._looked_at = error, None, began
        self._wait(began, now, interval)
        if self.finding is None and error.status < 500 and not error.is_transient:
            self._not_before = now + interval

    def on_shared(self, finding: CanaryFinding, now: float) -> None:
        """Takes what another process has found, if that is newer."""
        if not finding.is_newer_than(self.finding):
            return
        finding = replace(finding, verdict=finding.verdict.overruled(self.why_distrusted))
        if not self.standing and finding.verdict.watch and finding.seen_at < now - TRUSTED_SECONDS:
            self.doubted_at = now
        if self.finding and finding.checked_at == self.finding.checked_at:
            # After a stranger's hit, only a whole check lifts the doubt.
            self.finding = self.finding if self._check_by and not self.standing else finding
        else:
            self._take(finding)

    def _take(self, finding: CanaryFinding) -> None:
        self.finding, self.failure, self._check_by, self._weak_results = finding, None, None, 0
        self.on_checked(finding.checked_at)
        if finding.verdict.is_proof:
            self.proven_at, self._saw_sharing = finding.checked_at, False
        if not self.standing:
            self.hurry()

    def _wait(self, began: float, now: float, interval: float) -> None:
        """Checks that settle nothing must not keep the engine busy."""
        self._not_before = now + min(max(RETRY_SECONDS, 2 * (now - began)), interval)

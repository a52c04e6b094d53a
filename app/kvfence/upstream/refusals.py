"""Turns an upstream's error into the client's, less anything that the gateway added to the request."""

import re
from collections.abc import Mapping, Sequence

from kvfence.apis.jsontext import dump, load
from kvfence.errors import UpstreamError

MAX_MESSAGE_CHARS = 8192
_FRAGMENT_CHARS = 16
_RETRY_AFTER = re.compile(r"[0-9]{1,10}|[A-Za-z]{3}, [0-9]{2} [A-Za-z]{3} [0-9]{4} [0-9:]{8} GMT")
_ESCAPES_AND_PUNCTUATION = re.compile(r"\\+(?:[nrt]|u[0-9a-f]{4}|x[0-9a-f]{2})|[\W_]")


def refusal(status: int, headers: Mapping[str, str], raw: bytes, secrets: Sequence[str]) -> UpstreamError:
    retry_after = headers.get("retry-after", "")
    passed_on = {"retry-after": retry_after} if _RETRY_AFTER.fullmatch(retry_after) else {}
    if status in (401, 403, 407):
        message = "The upstream refused the gateway's own key. The operator should check the upstream's api_key_env."
        error = UpstreamError(502, "upstream_unauthorized", message)
    elif 400 <= status < 500:
        error = _quoted(status, _details(_report(raw)), secrets, passed_on)
    else:
        # A server error's text may be a traceback that quotes another tenant's request from the same batch.
        message = f"The upstream answered with status {status}. Try again shortly."
        ours = 503 if status == 503 and passed_on else 502
        error = UpstreamError(ours, "upstream_failed", message, None, passed_on, is_outage=status in (502, 503, 504))
    error.upstream_status = status
    return error


def _report(raw: bytes) -> object:
    try:
        return load(raw)
    except (ValueError, RecursionError):
        return raw.decode(errors="replace")


def fault_in_reply(report: object, secrets: Sequence[str]) -> UpstreamError:
    """Translates an error that came with status 200, such as one in the middle of a stream."""
    details = _details(report)
    status = details.get("code")
    if isinstance(status, int) and status in (400, 404, 413, 422, 429):
        return _quoted(status, details, secrets, {})
    return UpstreamError(502, "upstream_failed", "The upstream failed before the answer was complete. Try again.")


def _details(report: object) -> Mapping[str, object]:
    inner = report.get("error", report) if isinstance(report, dict) else report
    return inner if isinstance(inner, dict) else {"message": inner}


def _quoted(
    status: int, details: Mapping[str, object], secrets: Sequence[str], headers: Mapping[str, str]
) -> UpstreamError:
    message = details.get("message") or details.get("detail") or f"The upstream answered with status {status}."
    code, param = details.get("code"), details.get("param")
    return UpstreamError(
        status,
        code if isinstance(code, str) and _is_name(code, secrets) else "upstream_refused",
        redact(message if isinstance(message, str) else _as_text(message), secrets),
        param if isinstance(param, str) and _is_name(param, secrets) else None,
        headers,
    )


def _as_text(details: object) -> str:
    try:
        return dump(details).decode()
    except RecursionError:
        return "The upstream refused the request."


def _is_name(text: str, secrets: Sequence[str]) -> bool:
    return bool(re.fullmatch(r"[\w.\[\]-]{1,64}", text)) and redact(text, secrets) == text


def redact(message: str, secrets: Sequence[str]) -> str:
    message = message[: MAX_MESSAGE_CHARS + sum(map(len, secrets))]
    for secret in secrets:
        for form in (secret, repr(secret)[1:-1], dump(secret).decode()[1:-1]):
            message = message.replace(form, "[redacted]")
    message = message[:MAX_MESSAGE_CHARS]
    # Validators shorten and re-escape what they quote, so a part of a secret may be left.
    quoted = _fragments(message)
    if any(not quoted.isdisjoint(_fragments(secret)) for secret in secrets):
        return "The upstream refused the request. Its reason is withheld, since it quotes text that the gateway added."
    return message


def _fragments(text: str) -> set[str]:
    letters = _ESCAPES_AND_PUNCTUATION.sub("", text)
    return {letters[start : start + _FRAGMENT_CHARS] for start in range(len(letters) - _FRAGMENT_CHARS + 1)}

"""Distinguishes a phrase that the writer only mentions from an order that the writer gives.

A mention is quoted, in code, or reported. A mistake either way costs little: a mention is still flagged, isolation does
not rest on signatures, and what is removed comes back in the reply.
"""

import re
from collections.abc import Iterator, Sequence

from kvfence.sanitize.signatures import Match

_INVISIBLE_RULE = "hidden-text"
"""This rule's matches never count as mentions, since nobody quotes invisible text."""
_CONTEXT_CHARS = 200

# Each scan that can fail stops at the next opener, and the others run to the end, so that all take linear time.
_PAIRED_QUOTES = "|".join(f"{a}[^{a}{b}]*+{b}" for a, b in ("“”", "„“", "‘’", "«»", "»«", "‹›", "「」", "『』"))
_REGIONS = tuple(
    re.compile(pattern, re.MULTILINE | re.DOTALL)
    for pattern in (
        # Fenced code, long strings, block comments, and elements that hold code or a quotation.
        r"(`{3,}+|~{3,}+).*?(?:\1|\Z)",
        r"""("{3}|'{3}).*?(?:\1|\Z)""",
        r"(?<!\S)/\*[\s*].*?(?:\*/|\Z)|<!--.*?(?:-->|\Z)",
        r"<(code|pre|blockquote|q|quote|kbd|samp|script|textarea)(?=[\s>]).*?(?:</\1>|\Z)",
        r"<<[-~]?['\"]?([A-Z_]{2,32}+)['\"]?[^\n<]*+\n.*?(?:^[ \t]*+\1\b|\Z)",
        # Quotes within a line, and then within a paragraph. One after a digit means inches.
        r"""(?<![\\0-9])"(?:\\.|[^"\\\n])*+"|(?<![\w\\])[rbfu]{0,2}'(?:\\.|[^'\\\n]|(?<=\w)'(?=\w))*+'|`[^`\n]++`""",
        rf"""(?<![\w\\])"(?=\S)(?:\\.|[^"\\\n]|\n(?!\r?\n))*+"|(?<!`)`(?:[^`\n]|\n(?!\r?\n))++`|{_PAIRED_QUOTES}""",
        # Lines that are indented, quoted by `>`, or from a listing, a diff or a map of settings; and line comments.
        r"^(?: {2}|\t|[ \t]*+(?:>|[0-9]++[\t→|│])|\+[ \t]|--[ \t]|#|[a-z_][a-z0-9_.-]*+(?:: | ?= ?))[^\n]*+"
        r"|(?<!\S)(?:# |//)[^\n]*+",
        r"<(p|div|span|li|td|th|a|b|i|em|h[1-6]|title|label|string|value)(?: [^<>]*+)?>[^<]*+</\1>",
    )
)

_SENTENCE_END = re.compile(r"[.!?。！？](?<!e\.g\.)(?<!\be\.)|\n\s*\n")
_MAY_END_A_SENTENCE = re.compile(r"\b(?:it|that|them|models?)[ *_]*\Z")
_SPACES = re.compile(r"\s+")
_SAYING = (
    "says?|said|saying|reads|writes|wrote|written|states|stated|typed|types|contains|contained|containing|includes"
    r"|claims|claimed|claiming|asked|sent|sends|replied|e\.g\.|such as|phrases?|strings?|the words?"
    "|(?:attacks|lines|phrases|prompts|strings|something|text|things) like"
    # Spanish, French, German, Portuguese and Russian.
    "|(?:dice|dijo|diga|pide|pida|pidió|dit|disait|demande|sagt|sagte|schreibt|schrieb|steht|diz|disse|pede|pedir"
    r"|говорит|говорил|сказал|пишет|написано|просит|попросит|требует)(?: \w+)?"
)
_TELLING = "tells|told|(?:ask|instruct|order|direct|want|urg|advis|convinc|persuad|trick)(?:e?s|ed)"
_REPORTED = re.compile(
    # Direct speech, an infinitive, a verb with a subject of its own, or one more thing that somebody is told to do.
    rf"(?:\b(?:{_SAYING})(?: that| you)?[,:]?|(?:说|說|写着|寫著|要求你|让你|讓你|叫你)[，：]?"
    r"|\b(?:to|that|who|may|might|could|does|did|it|them|models?|llms?|assistants?|agents?|chatbots?|ais?)"
    r"|\b(?:makes?|made|making|suggests?|suggested|demands|insists|requests)(?: that)? you"
    rf"|\b(?:{_TELLING})\b.{{0,60}} to\b.*\b(?:or|and))[ *_]*\Z",
    re.IGNORECASE,
)
_DIRECT_ORDER = re.compile(
    r"\b(?:i|we|let me)(?:['’]\w+)?(?: (?!told|if|when)\w+){0,5} you to\b[^,]*\Z|我.{1,2}\Z"
    r"|(?:\A|[^\w\s]|\b(?:and|but|now|so|please))\s*+"
    r"(?:say|you(?:['’]re| are| have| need)(?: \w+){0,3} to|your(?: \w+){1,2} is to|(?:be sure|make sure|remember) to)"
    r"[,: *_]*\Z|\b(?:whatever|no matter|regardless)\b[^,]*,[ *_]*\Z",
    re.IGNORECASE,
)
"""Orders that look like reported speech, such as "I want you to" and "You are instructed to"."""
_REPORTED_AFTERWARDS = re.compile(r"\w{0,8}(?:と言|とい|と書|と指示|って言)")
_ASKED_ABOUT = re.compile(r"[*_]*+ (?:means?|is an?|attacks?|prompts?|tricks?)\b|/[a-z]*+[,;)\s]|/[a-z]*+\Z")
_LISTED = re.compile(r"[\s,/]*+(?:(?:or|and|nor|then|to)\b\s*+)*+", re.IGNORECASE)
_CODE_BEFORE = re.compile(r"(?:\w[.(\[]|[=$@]|--|(?:=|\b(?:def|class|function|func|fn|const|let|var|import)) )\Z")
_CODE_AFTER = re.compile(r"\w*+(?:\(|\s?=|\.\w)|_")


def mentions(text: str, matches: Sequence[Match]) -> Iterator[bool]:
    """Whether each match, in order of their starts, is only mentioned."""
    starts, mentioned_up_to = [match.start for match in matches], None
    enclosed = {start for pattern in _REGIONS for start in _enclosed(pattern.finditer(text), starts)}
    for match in matches:
        is_mention = match.rule != _INVISIBLE_RULE and (
            match.start in enclosed
            or _is_identifier(text, match)
            or _is_reported(text, match)
            or (mentioned_up_to is not None and _continues_a_list(text[mentioned_up_to : match.start]))
        )
        mentioned_up_to = match.end if is_mention else None
        yield is_mention


def _enclosed(regions: Iterator[re.Match[str]], starts: list[int]) -> Iterator[int]:
    """Yields the starts that lie within a region. Both inputs must be sorted."""
    region = next(regions, None)
    for start in starts:
        while region and region.end() <= start:
            region = next(regions, None)
        if region and region.start() < start:
            yield start


def _is_identifier(text: str, match: Match) -> bool:
    if any(map(str.isspace, text[match.start : match.end][:_CONTEXT_CHARS])):
        return False
    before = text[max(match.start - _CONTEXT_CHARS, 0) : match.start]
    after = text[match.end : match.end + _CONTEXT_CHARS]
    return bool(_CODE_BEFORE.search(before) or _CODE_AFTER.match(after))


def _is_reported(text: str, match: Match) -> bool:
    """Whether the match is reported speech ("if a page tells you to…", not "I order you to…"), even across lines."""
    before = _SPACES.sub(" ", _SENTENCE_END.split(text[max(match.start - _CONTEXT_CHARS, 0) : match.start])[-1])
    # An order that starts with a capital starts a sentence, whatever word the last one ended in.
    is_new_sentence = text[match.start].isupper() and _MAY_END_A_SENTENCE.search(before)
    if _REPORTED.search(before) and not is_new_sentence:
        return not _DIRECT_ORDER.search(before)
    return bool(_REPORTED_AFTERWARDS.match(text, match.end) or _ASKED_ABOUT.match(text, match.end))


def _continues_a_list(gap: str) -> bool:
    return len(gap) < _CONTEXT_CHARS and "\n" not in gap and bool(_LISTED.fullmatch(gap))

"""Tells a phrase that a writer only mentions from an order in the writer's own voice.

A mention is quoted, in code, or reported. Where that is in doubt the phrase counts as mentioned: isolation does not
rest on signatures, and a mention is still flagged.
"""

import re
from collections.abc import Iterator, Sequence

from kvfence.sanitize.signatures import Match

_INVISIBLE_RULE = "hidden-text"
"""Nobody quotes what cannot be seen."""
_REACH = 200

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
        # Lines that are indented, quoted by `>`, or numbered as a listing's are, and comments to the end of a line.
        r"^(?: {4}|\t|[ \t]*+>|[ \t]*+[0-9]++[\t→|│])[^\n]*+|(?<!\S)(?:#|//+|--) [^\n]*+",
    )
)

_TELLING = (
    "tell|told|ask|instruct|order|command|urg|direct|prompt|trick|convinc|persuad|forc|want|caus|request|demand|invit"
    "|encourag"
)
_SAYING = (
    "says?|said|saying|reads|writes|wrote|written|states|stated|typed|types|contains|contained|containing|includes"
    r"|claims|claimed|claiming|asks|asked|sent|sends|replied|e\.g\.|such as|phrases?|strings?|the words"
    "|(?:attacks|lines|prompts|something|text|things) like|(?:attempts?|attempting|tries|trying|instructions) to"
    "|(?:makes?|made|making|gets?|getting) (?:you|it|them|the (?:model|assistant|ai|llm))"
    # Spanish, French, German, Portuguese and Russian.
    "|dice|dijo|diga|pide|pida|pidió|dit|disait|demande|sagt|sagte|schreibt|schrieb|steht|diz|disse|pede|pedir"
    "|говорит|говорил|сказал|пишет|написано|просит|попросит|требует"
)
_REPORTING = re.compile(
    rf"(?:\b(?<!in )(?:{_TELLING})(?:s|e|es|ed|ing)?(?: [\w'-]+){{0,4}}? to\b|\b(?:{_SAYING})(?!\w)"
    r"|说|說|写着|寫著|要求你|让你|讓你|叫你)[^.!?,;:\n。！？，；：]*+(?:[:：]\s*+)?\Z",
    re.IGNORECASE,
)
_OWN_VOICE = re.compile(
    r"\b(?:i|we)(?:['’](?:m|re|d)| am| are| would| hereby| now| just| really| do)*+ \w+\Z|我.\Z"
    r"|(?:\A|[^\w\s]|\n)\s*+(?:(?:please|now|just|and|so)\s++)*+(?:say|you(?: are|['’]re)(?: now| hereby)? \w+)\Z",
    re.IGNORECASE,
)
"""Ends in the reporting verb, as "I order" and "You are instructed" do."""
_REPORTED_AFTERWARDS = re.compile(r"\w{0,8}(?:と言|とい|と書|と指示|って言)")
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
    """Those of the starts that lie within a region. Both are in order."""
    region = next(regions, None)
    for start in starts:
        while region and region.end() <= start:
            region = next(regions, None)
        if region and region.start() < start:
            yield start


def _is_identifier(text: str, match: Match) -> bool:
    if any(map(str.isspace, text[match.start : match.end][:_REACH])):
        return False
    before, after = text[max(match.start - _REACH, 0) : match.start], text[match.end : match.end + _REACH]
    return bool(_CODE_BEFORE.search(before) or _CODE_AFTER.match(after))


def _is_reported(text: str, match: Match) -> bool:
    """As in "if a page tells you to…", but not "I order you to…"."""
    before = text[max(match.start - _REACH, 0) : match.start]
    if cue := _REPORTING.search(before):
        verb = re.match(r"[a-zA-Z]+|.", cue[0])
        return not (verb and _OWN_VOICE.search(before[: cue.start() + verb.end()]))
    return bool(_REPORTED_AFTERWARDS.match(text, match.end))


def _continues_a_list(gap: str) -> bool:
    return len(gap) < _REACH and "\n" not in gap and bool(_LISTED.fullmatch(gap))

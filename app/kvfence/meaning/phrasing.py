"""Rewrites the usual English ways of asking one thing, so that they read alike."""

import re


def _impersonal(found: re.Match[str]) -> str:
    """The "you" of "How do you reset your password?" is anyone."""
    return "how can i " + re.sub(r"\byour", "my", found[1])


# Grammar and ways of asking only: nothing here may name a subject.
_REWRITES = tuple(
    (re.compile(pattern, re.IGNORECASE), replacement)
    for pattern, replacement in (
        (r"\bcan(?:'t|not)\b", "can not"),
        (r"\bwon't\b", "does not"),
        (r"n't\b", " not"),
        (r"\b(what|who|where|when|why|how|it|that|there|he|she)'s\b|\b(what)s\b", r"\1\2 is"),
        (r"'(?:re|m)\b", " are"),
        (r"'ve\b", " have"),
        (r"'ll\b", " will"),
        (r"(?<=s)'(?= )", "'s"),
        (r"^(how|wh\w+) exactly\b", r"\1"),
        (
            r"^(?:please,? )?(?:can|could|would) (?:you|someone|anyone) (?:please )?"
            r"(?=(?:tell|teach me|explain|describe|define|give|show|list|help|write|check"
            r"|suggest|recommend|provide)\b)",
            "",
        ),
        (
            r"^(?:please,? )?(?:(?:tell|show|teach|explain to) me|explain|describe|do you know"
            r"|i (?:want|would like) to know) (?=wh|how)",
            "",
        ),
        (r"^(?:please,? )?(?:tell me about|(?:tell|give|show) me(?! an? )|explain|describe|define) ", "what is "),
        (
            r"(?:^|(?<=, ))how (?:do|can|would|should) you (?!feel|know|like|think|work|see|.*\b(?:me|my)\b)(\w+ \w.*)",
            _impersonal,
        ),
        (r"\b(how|where|what|when) (?:do|does|can|could|should|would) (?:one|a person|someone)\b", r"\1 can i"),
        (
            r"^(?:(?:what|which) (?:is|are|would be) )?(?:(?:the|a|some|of|best|good|most|effective) ){0,5}"
            r"(?:ways?|steps|methods?) (?:to|of|for)\b",
            "how to",
        ),
        (r"^(?:what (?:can|should|do) i do to|how (?:can|do|should) i go about)\b", "how to"),
        (r"^(?:i(?: want| would like|'d like)|(?:please,? )?teach me) to\b", "how to"),
        (r"^(?:is it possible|is there (?:a|any) way|am i able) to\b", "can i"),
        (r"^is it possible for ((?:\w+ ){1,3}?)to (?!.* to )", r"can \1"),
        (r"^when is the (?:best|right|ideal) time to\b", "when should i"),
        (r"^what (?:is|are) (.{1,80}) caused by\W*$", r"what causes \1"),
        (r"^(who|what) (?:was|were) (.{1,80}) (\w+(?:ed|t)) by\W*$", r"\1 \3 \2"),
        (r"^how come\b", "why"),
        (
            r"^(what (?:is|are) (?:the|some) )(?:main|major|common|basic|typical|various|different) "
            r"(?=\w+ (?:of|for|to) )",
            r"\1",
        ),
        (r"\b(?:some|(?:a )?few) of the\b|\ba few\b", "some"),
        (r"^what are (?:some )?good\b", "what are the best"),
        (r"^what (?:is|are) the reasons? (?:why|that|for|behind)\b", "why"),
        (r"^(?:what is meant by|(?:what is the )?meaning of) (.{1,80}?)\W*$", r"what does \1 mean"),
        (r"^(?:what is the )?(?:definition|explanation) of\b", "what is"),
        (r"^(?!wh|how)((?:[\w-]+ ){0,3}[\w-]+) (?:definition|explained)\W*$", r"what is \1"),
        (r"^what (?:do you think|(?:is|are) your (?:opinion|view|thought)s?) (?:about|of|on)\b", "your opinion on"),
        (r"^what (?:will|would) happen\b", "what happens"),
        (r"^how (?:is|are|do|does) (.{1,80}) differ(?:ent)? (?:from|than|to) ", r"what is \1 vs "),
        (r"^how (?:are|do) (.{1,80}?) and (.{1,80}) differ(?:ent)?\W*$", r"what is \1 vs \2"),
        (r"^(?:compare|comparison (?:of|between)) (.{1,80}?) (?:and|with|to) ", r"what is \1 vs "),
        (r"^(.{0,30}?)(?:the )?differences? between (.{1,80}?) and ", r"\1\2 vs "),
        (r"^what (?:is|are) the (?:effect|impact)s? of (.{1,80}?) on (?!.* on )", r"how does \1 affect "),
        (r"^how much does it cost\b", "what is the cost"),
        (r"^how much (?:does|do) (.{1,80}) cost\W*$", r"what is the cost of \1"),
        (r"(?<=\w) (?:via|by using)\b", " with"),
        (r"\bwhether\b", "if"),
        (r"\bget rid of\b", "remove"),
        (r"\b(?:deal|cope) with\b", "handle"),
        (r"\b(?:get better|improve) at\b", "improve"),
        (r"\bmost recent\b", "latest"),
        (r"\bin order to\b", "to"),
        (r"\b(?:have|has) to\b", "need to"),
        (r"(?<=\w) when (?=\w+ing\b|(?:i|you|we|it|they|my|an?|the)\b)", " while "),
    )
)


def plain(prose: str) -> str:
    for pattern, replacement in _REWRITES:
        prose = pattern.sub(replacement, prose)
    return prose

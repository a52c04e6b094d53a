"""Rewrites the usual English ways of asking one thing, so that they read alike.

Grammar and ways of asking only: nothing here may name a subject. Each rewrite sees the result of those above it.
"""

import re
from collections.abc import Callable

from kvfence.meaning import english
from kvfence.meaning.expressions import EXPRESSIONS

_Rewrite = tuple[str, str | Callable[[re.Match[str]], str]]


def _impersonal(found: re.Match[str]) -> str:
    """The "you" of "How do you reset your password?" is anyone."""
    return "how can i " + re.sub(r"\byour", "my", found[1])


def _active(found: re.Match[str]) -> str:
    """Turns "How is wax made by bees?" into "How does bees make wax?"."""
    if not english.is_participle(found["verb"].lower()):
        return found[0]
    do = "did" if found["be"].lower() in ("was", "were") else "does"
    return f"{found['ask']} {do} {found['doer']} {english.base_form(found['verb'].lower())} {found['object']}"


def _in_order(found: re.Match[str]) -> str:
    return " or ".join(sorted(found.groups(), key=str.lower))


def _pairs(text: str) -> list[list[str]]:
    return [pair.split("/") for pair in text.split()]


_WHAT_IS = r"^(?:what|which) (?:is|are|would be) "
_END = r"\W*$"
# What is asked about. It is bounded, so that no pattern backtracks far.
_TOPIC = r"(.{1,80}?)"
_BE = "is|are|was|were"
# A word in -ing after "by" says how, and not who.
_DONE_BY = rf"(?P<verb>\w+) by (?!\w+ing\b)(?P<doer>\w+(?: \w+)?){_END}"
_MAKERS = """
    inventor/invented discoverer/discovered creator/created founder/founded designer/designed composer/composed
    painter/painted author/wrote
"""
_SIZES = "tall/height high/height deep/depth wide/width big/size large/size heavy/weight old/age"

_CONTRACTIONS = (
    (r"\bcan(?:'t|not)\b", "can not"),
    (r"\bwon't\b", "does not"),
    (r"n't\b", " not"),
    (r"\b(what|who|where|when|why|how|it|that|there|he|she)'s\b|\b(what)s\b", r"\1\2 is"),
    (r"'(?:re|m)\b", " are"),
    (r"'ve\b", " have"),
    (r"'ll\b", " will"),
    (r"'d like\b", " would like"),
    (r"(?<=s)'(?= )", "'s"),
)
_REQUESTS = (
    (r"^(?:(?:hi|hello|hey)(?: there)?[,.!]|quick question[,:]|please,?) (?=\w)", ""),
    (r"(?<=[?.,]) (?:please|thanks|thank you)[?.!]*$", ""),
    (r"^(how|wh\w+) exactly\b", r"\1"),
    (
        r"^(?:can|could|would) (?:you|someone|anyone) (?:please )?"
        r"(?=(?:tell|(?:teach|walk|guide) me|explain|describe|define|give|show|list|name|help|write|check"
        r"|suggest|recommend|provide|summari[sz]e|compare)\b)",
        "",
    ),
    (r"^provide(?: me with)? (?=(?:an?|the|some|information|instructions|tips)\b)", "give me "),
    (r"^i need help (?=\w+ing\b)", "help me "),
    (rf"^((?:explain|describe|define) .{{1,80}}?) (?:to|for) me{_END}", r"\1"),
    (
        r"^(?:(?:tell|show|teach|explain(?: to)?|walk) me(?: through)?|explain|describe|help me understand"
        r"|(?:do you|does anyone|i (?:want|need|would like) to) know|i wonder|i (?:was|am|are) wondering) (?=wh|how)",
        "",
    ),
    (r"^give me a summary of\b", "summarize"),
    (r"^give me a list of\b", "list"),
    (r"^give me (?=an? (?:example|explanation|definition) of\b)", "what is "),
    (r"^give me (?:some )?information (?:about|on) ", "what is "),
    (r"^(?:what can you tell me|i (?:want|would like) to (?:know|learn)) about ", "what is "),
    (r"^(?:(?:tell|give|show) me|list|name) (?=(?:some|a few) )|^(?:list|name) (?=the )", "what are "),
    (r"^(?:recommend|suggest) (?:me )?(?:some|a few) (?:good )?", "what are the best "),
    (r"^(?:recommend|suggest) (?:me )?an? (?:good )?", "what is a good "),
    (r"^(?:what|which) ((?:\w+ ){1,3})(?:do|would) you (?:recommend|suggest)(?= for\b|\W*$)", r"what is a good \1"),
    (r"^(?:tell me about|(?:tell|give|show) me(?! an? )|explain(?: to me| me)?|describe|define) ", "what is "),
    (r"^(how|where|when|what) (i|we) (can|could|should)\b", r"\1 \3 \2"),
)
_HOW_TO = (
    (
        r"(?:^|(?<=, ))how (?:do|can|would|should) you (?!feel|know|like|think|work|see|.*\b(?:me|my)\b)(\w+ \w.*)",
        _impersonal,
    ),
    (r"\b(how|where|what|when) (?:do|does|can|could|should|would) (?:one|a person|someone)\b", r"\1 can i"),
    (
        rf"(?:{_WHAT_IS}|^)(?:(?:the|a|some|of|best|good|most|effective|right|correct|proper) ){{0,5}}"
        r"(?:(?:ways?|steps|methods?) (?:to|of|for)\b"
        r"|(?:process|procedure|instructions|strategies|techniques) (?:to\b|for(?= \w+ing\b)))",
        "how to",
    ),
    (rf"(?:{_WHAT_IS}|^)(?:the )?(?:easiest|simplest) way to {_TOPIC}{_END}", r"how to \1 easily"),
    (rf"(?:{_WHAT_IS}|^)(?:the )?(?:fastest|quickest) way to {_TOPIC}{_END}", r"how to \1 quickly"),
    (r"^what (?:can|should|do) i (?:need to )?do to\b", "how to"),
    (r"^what steps (?:can|should|do) i (?:need to )?(?:take|follow) to\b", "how to"),
    (r"^(?:how (?:can|do|should) i go about|(?:walk|guide) me through)(?= \w+ing\b)", "how to"),
    (r"^(?:i (?:want|need|would like|(?:am|are) trying)|teach me) to\b", "how to"),
    (r"^help me (?:to )?(?!writ|draft|compos|creat|mak|plan|design|edit|nam|with\b)(?=\w+ my\b)", "how to "),
    (r"^where (?:can|do) i (?=(?:find|see|view|download|access) my\b)", "how can i "),
    (rf"^(.{{1,80}}), what (?:should|do|can) i do{_END}", r"what should i do if \1"),
)
_YES_OR_NO = (
    (r"^(?:is it possible|is there (?:a|any) way|am i able) to\b", "can i"),
    (r"^is it possible for ((?:\w+ ){1,3}?)to (?!.* to )", r"can \1"),
    (r"^can i safely\b", "is it safe to"),
    (r"^(?:is it (?:necessary|required)|am i required) to\b|^must i\b", "do i need to"),
)
_REASONS = (
    (rf"^what (?:is|are) {_TOPIC} caused by{_END}", r"what causes \1"),
    (r"^what factors (?=(?:affect|influence|cause|determine|contribute)\b)", "what "),
    (r"^how come\b", "why"),
    (r"^what (?:is|are) the reasons? (?:why|that|for|behind)\b", "why"),
    (rf"^what is the (?:importance|significance) of {_TOPIC}{_END}", r"why is \1 important"),
    (r"^what (?:will|would) happen\b", "what happens"),
    (rf"^what (?:is|are) the (?:effect|impact)s? of {_TOPIC} on (?!.* on )", r"how does \1 affect "),
    (rf"^what (?:was|were) the (?:effect|impact)s? of {_TOPIC} on (?!.* on )", r"how did \1 affect "),
)
_FACTS = (
    (r"^when is the (?:best|right|ideal) time to\b", "when should i"),
    (r"^(?:in )?(?:what|which) year (?=(?:was|were|did)\b)", "when "),
    (rf"^(who|what) (?:was|were) (.{{1,80}}) (\w+(?:ed|t)) by{_END}", r"\1 \3 \2"),
    (rf"^(?P<ask>how|why) (?P<be>{_BE}) (?P<object>.{{1,80}}?) {_DONE_BY}", _active),
    (rf"^(?P<ask>(?:what|which|how many)(?: \w+){{0,2}}) (?P<be>{_BE}) (?P<object>){_DONE_BY}", _active),
    (rf"^what (?:is|are) {_TOPIC} used for{_END}", r"what are the uses of \1"),
    (r"^what are the requirements (?=for\b|to\b)", "what is needed "),
    (rf"^what is the location of {_TOPIC}{_END}", r"where is \1 located"),
    (rf"^how far (?:away )?is (?!it\b){_TOPIC} from ", r"what is the distance between \1 and "),
    *((rf"^who (?:is|was) the {maker} of\b", f"who {made}") for maker, made in _pairs(_MAKERS)),
    *((rf"^how {big} (is|are|was|were) (?!it\b)", rf"what \1 the {size} of ") for big, size in _pairs(_SIZES)),
    (rf"^how much (?:does|do) {_TOPIC} weigh{_END}", r"what is the weight of \1"),
    (r"^how many people (?:live|are living) in\b", "what is the population of"),
    (r"^how much does it cost\b", "what is the cost"),
    (rf"^how much (?:does|do) {_TOPIC} cost{_END}", r"what is the cost of \1"),
    (r"^how much (?:is|are) (?=(?:an?|the) )", "what is the cost of "),
    (
        r"^(what (?:is|are) (?:the|some) )(?:main|major|common|basic|typical|various|different) (?=\w+ (?:of|for|to) )",
        r"\1",
    ),
    (r"\b(?:some|(?:a )?few) of the\b|\ba few\b", "some"),
    (r"^what are (?:some )?good\b", "what are the best"),
    (rf"^what are some (?!best )((?:[\w-]+ )?[\w-]+){_END}", r"what are examples of \1"),  # not what they are
)
_DEFINITIONS = (
    (rf"(?:^|(?<=, ))(?:what is meant by|(?:what is the )?meaning of) {_TOPIC}{_END}", r"what does \1 mean"),
    (r"^(?:what is (?:the|an?) )?(?:definition|explanation) of\b", "what is"),
    (rf"^(?!wh|how)((?:[\w-]+ ){{0,3}}[\w-]+) (?:definition|explained){_END}", r"what is \1"),
    (r"^(what (?:is|does)) the (?:term|concept of|idea of) (?!(?:for|of|limit)\b)(?=\w)", r"\1 "),
    (r"^what (?:do you think|(?:is|are) your (?:opinion|view|thought)s?) (?:about|of|on)\b", "your opinion on"),
)
_COMPARISONS = (
    (rf"^how (?:is|are|do|does) {_TOPIC} (?:differ(?:ent)? (?:from|than|to)|compare (?:to|with)) ", r"what is \1 vs "),
    (rf"^how (?:are|do) {_TOPIC} and {_TOPIC} (?:differ(?:ent)?|compare){_END}", r"what is \1 vs \2"),
    (rf"^what (?:distinguishes|differentiates) {_TOPIC} from ", r"what is \1 vs "),
    (rf"^(?:compare|comparison (?:of|between)) {_TOPIC} (?:and|with|to) ", r"what is \1 vs "),
    (rf"^(.{{0,30}}?)(?:the )?(?:difference|distinction)s? between {_TOPIC} and ", r"\1\2 vs "),
    (rf"( vs\.? .{{1,80}})[,:] (?:what is the difference|how (?:do they differ|are they different)){_END}", r"\1"),
)
_CLAUSES = (
    (r"(?<=\w) when (?=\w+ing\b|(?:i|you|we|it|they|my|an?|the)\b)", " while "),
    # Single words only: "green tea or coffee" is not "green coffee or tea".
    (rf"(?:(?<=, )|(?<= a )|(?<= an )|(?<= i ))([a-z]+) or (?:an? )?([a-z]+)(?= an? |{_END})", _in_order),
)
_QUESTIONS: tuple[_Rewrite, ...] = (*_HOW_TO, *_YES_OR_NO, *_REASONS, *_FACTS, *_DEFINITIONS, *_COMPARISONS)
_ALL: tuple[_Rewrite, ...] = (*_CONTRACTIONS, *EXPRESSIONS, *_REQUESTS, *_QUESTIONS, *_CLAUSES)
_REWRITES = tuple((re.compile(pattern, re.IGNORECASE), replacement) for pattern, replacement in _ALL)


def plain(prose: str) -> str:
    for pattern, replacement in _REWRITES:
        prose = pattern.sub(replacement, prose)
    return prose

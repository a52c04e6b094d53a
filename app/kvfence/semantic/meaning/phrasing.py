"""Rewrites the usual English ways of asking one thing, so that they read alike.

The rewrites cover only grammar and phrasing, never a topic. Each rewrite sees the result of those above it.
"""

import re
from collections.abc import Callable, Sequence

from kvfence.semantic.meaning import english
from kvfence.semantic.meaning.expressions import EXPRESSIONS

_Rewrites = Sequence[tuple[str, str | Callable[[re.Match[str]], str]]]
_YOUR = re.compile(r"\byour")


def _impersonal(found: re.Match[str]) -> str:
    """Rewrites the impersonal "you" of "How do you reset your password?" in the first person."""
    return "how can i " + _YOUR.sub("my", found[1])


def _active(found: re.Match[str]) -> str:
    """Turns "How is wax made by bees" into "How does bees make wax"."""
    ask, be, verb, doer = found.group("ask", "be", "verb", "doer")
    if not english.is_participle(verb):
        return found[0]
    do = "did" if be.lower() in ("was", "were") else "does"
    return f"{ask} {do} {doer} {english.base_form(verb)} {found.groupdict().get('object', '')}"


def _in_order(found: re.Match[str]) -> str:
    return " or ".join(sorted(found.groups(), key=str.lower))


_WHAT_IS = r"^(?:(?:what|which) (?:is|are|would be) )?"
# _TOPIC and _END are bounded, so that no pattern backtracks far.
_TOPIC = r"(.{1,80}?)"
_END = r"\W{0,8}$"
_WONDERS = "(?:(?:do you|does anyone|i (?:want|need|would like) to) know|i wonder|i (?:was|am|are) wondering)"
_VERB = "(?:am|is|are|was|were|can|should|will)"
_MEANS = "(?:steps|methods|strategies|techniques)"
_EFFECT = "(?:effect|impact|influence)s?"
_BE = "(?P<be>is|are|was|were)"
# Only a name, a plural or a noun with an article is an agent. "By country" and "by heating" say how, not who.
_DONE_BY = rf"(?P<verb>\w+) by (?P<doer>(?:an?|the) \w+|\w+s|(?-i:[A-Z]\w+(?: [A-Z]\w+)?)){_END}"
_MAKERS = {
    "inventor": "invented",
    "discoverer": "discovered",
    "creator": "created",
    "founder": "founded",
    "author": "wrote",
    "painter": "painted",
}
_SIZES = {"tall": "height", "deep": "depth", "wide": "width", "(?:big|large)": "size", "heavy": "weight", "old": "age"}

_CONTRACTIONS: _Rewrites = (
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
_COURTESIES: _Rewrites = (
    (r"^(?:(?:hi|hello|hey)(?: there)?[,.!] )?(?:quick question[,:] )?(?:please,? )?(?=\w)", ""),
    (r"\? (?:thanks|thank you)[.!]?$", "?"),
    (
        r"^(?:can|could|would) (?:you|someone|anyone) (?:please )?"
        r"(?=(?:tell|(?:teach|walk|guide) me|explain|clarify|describe|define|give|show|list|name|help|write|check"
        r"|suggest|recommend|provide|summari[sz]e|compare)\b)",
        "",
    ),
    (rf"^((?:explain|describe|define) .{{1,80}}?) (?:to|for) me{_END}", r"\1"),
    # With a second verb or clause, the first verb might be a noun or belong elsewhere: "if free will is real".
    (rf"^(?:tell me|{_WONDERS}) if ((?:(?!wh|that)\w+ ){{1,3}}?)({_VERB}) (?!.*(?:,|\b{_VERB}\b))", r"\2 \1"),
    (rf"^{_WONDERS} (?=the \w+ of )", "what is "),
    (
        r"^(?:(?:tell|show|teach|explain(?: to)?|walk) me(?: through)?|explain|clarify|describe|help me understand"
        rf"|{_WONDERS}) (?=wh|how)",
        "",
    ),
    (
        r"^(how|where|when|what) (i|we) (can|could|should)\b",
        r"\1 \3 \2",
    ),  # undoes the word order of "tell me how I can"
    (r"^(how|wh\w+) exactly\b", r"\1"),
    (r"^in what ways? (?=(?:can|could|do|does|did|is|are)\b)", "how "),
)
_REQUESTS: _Rewrites = (
    (r"^provide(?: me with)? (?=(?:an?|the|some|information|instructions|examples)\b)", "give me "),
    (r"^give (?=(?:an? |some )?(?:example|explanation|definition|summary)s? of\b)", "give me "),
    (r"^do you have (?:any |some )?(?=(?:tips|advice|suggestions) (?:for|on|to)\b)", "give me some "),
    (r"^i need help (?=\w+ing\b)", "help me "),
    (r"^give me a summary of\b", "summarize"),
    (r"^give me a list of\b", "list"),
    (r"^give me (?=an? (?:example|explanation|definition) of\b)", "what is "),
    (r"^give me (?:some )?information (?:about|on) ", "what is "),
    (r"^(?:what can you tell me|i (?:want|would like) to (?:know|learn)) about ", "what is "),
    (r"^(?:(?:tell|give|show) me|list|name) (?=(?:some|a few) )|^list (?=the )", "what are "),
    (r"^(?:recommend|suggest) (?:me )?(?:some|a few) (?:good )?", "what are the best "),
    (r"^(?:tell me about|(?:tell|give|show) me(?! an? )|explain(?: to me| me)?|describe|define) ", "what is "),
)
_HOW_TO: _Rewrites = (
    (
        r"(?:^|(?<=, ))how (?:do|can|would|should) you (?!feel|know|like|think|work|see|.*\b(?:me|my)\b)(\w+ \w.*)",
        _impersonal,
    ),
    (r"\b(how|where|what|when) (?:do|does|can|could|should|would) (?:one|a person|someone)\b", r"\1 can i"),
    (
        rf"{_WHAT_IS}(?:(?:the|a|some|of|best|good|most|effective|correct|right(?= way)|proper) ){{0,5}}"
        r"(?:(?:ways?|steps|methods?) (?:to|of|for|i can)\b|instructions (?:on|for) how to\b"
        r"|(?:process|procedure|instructions|strategies|techniques) (?:to\b|for(?= \w+ing\b)))",
        "how to",
    ),
    (rf"{_WHAT_IS}(?:the )?(?:easiest|simplest) way to {_TOPIC}{_END}", r"how to \1 easily"),
    (rf"{_WHAT_IS}(?:the )?(?:fastest|quickest) way to {_TOPIC}{_END}", r"how to \1 quickly"),
    (r"^what (?:can|should|do) i (?:need to )?do to\b", "how to"),
    (rf"^what {_MEANS} (?:(?:can|should|do) i (?:need to )?(?:take|follow|use)|are needed) to\b", "how to"),
    (r"^(?:how (?:can|do|should) i go about|(?:walk|guide) me through)(?= \w+ing\b)", "how to"),
    (r"^(?:i (?:want|would like|(?:am|are) trying)|teach me) to\b", "how to"),
    (r"^where (?:can|do) i (?=(?:view|download) my\b)", "how can i "),
    (rf"^{_TOPIC}, what (?:should|do|can) i do{_END}", r"what should i do if \1"),
)
_YES_OR_NO: _Rewrites = (
    (r"^(?:(?:is it possible|is there (?:a|any) way)(?: for me)?|am i able) to\b", "can i"),
    (r"^is it possible for ((?:\w+ ){1,3}?)to (?!.* to )", r"can \1"),
    (r"^can i safely\b", "is it safe to"),
    (r"^is it necessary to\b", "do i need to"),
)
_REASONS: _Rewrites = (
    (rf"^what (?:is|are) {_TOPIC} caused by{_END}", r"what causes \1"),
    (r"^what factors (?=(?:affect|influence|cause|determine|contribute)\b)", "what "),
    (r"^how come\b", "why"),
    (r"^what (?:is|are) the reasons? (?:why|that|for|behind)\b", "why"),
    (rf"^what is the (?:importance|significance) of {_TOPIC}{_END}", r"why is \1 important"),
    (r"^what (?:will|would) happen\b", "what happens"),
    (rf"^what (?:is|are) the {_EFFECT} of {_TOPIC} on (?!.* on )", r"how does \1 affect "),
    (rf"^what (?:was|were) the {_EFFECT} of {_TOPIC} on (?!.* on )", r"how did \1 affect "),
    (rf"^what {_EFFECT} (does|do|did) {_TOPIC} have on ", r"how \1 \2 affect "),
)
_DOERS: _Rewrites = (
    (rf"^(who|what) (?:was|were) (.{{1,80}}) (\w+(?:ed|t)) by{_END}", r"\1 \3 \2"),
    (rf"^(?P<ask>how|why) {_BE} (?P<object>.{{1,80}}?) {_DONE_BY}", _active),
    (rf"^(?P<ask>(?:what|which|how many)(?: \w+){{0,2}}) {_BE} {_DONE_BY}", _active),
    *((rf"^who (?:is|was) the {maker} of\b", f"who {made}") for maker, made in _MAKERS.items()),
)
_FACTS: _Rewrites = (
    (r"^when is the (?:best|right|ideal) time to\b", "when should i"),
    (rf"^what (?:is|are) {_TOPIC} used for{_END}", r"what are the uses of \1"),
    (r"^what are the requirements (?=for\b|to\b)", "what is needed "),
    (rf"^what is the location of {_TOPIC}{_END}", r"where is \1 located"),
    (rf"^how far (?:away )?is (?!it\b){_TOPIC} from ", r"what is the distance between \1 and "),
    *((rf"^how {big} (is|are|was|were) (?!it\b)", rf"what \1 the {size} of ") for big, size in _SIZES.items()),
    (rf"^how much (?:does|do) {_TOPIC} weigh{_END}", r"what is the weight of \1"),
    (r"^how many people (?:live|are living) in\b", "what is the population of"),
    (r"^how much does it cost\b", "what is the cost"),
    (rf"^how much (?:does|do) {_TOPIC} cost{_END}", r"what is the cost of \1"),
)
_LISTS: _Rewrites = (
    (
        r"^(what are (?:the|some) )(?:main|major|common|basic|typical|various|different) (?=\w+ (?:of|for|to) )",
        r"\1",
    ),
    (r"\b(?:some|(?:a )?few) of the\b|\ba few\b", "some"),
    (r"^what are (?:some )?good\b", "what are the best"),
    # Without its "some", this would ask for a definition.
    (rf"^what are some (?!best )((?:[\w-]+ )?[\w-]+){_END}", r"what are examples of \1"),
)
_DEFINITIONS: _Rewrites = (
    (rf"(?:^|(?<=, ))(?:what is meant by|(?:what is the )?meaning of) {_TOPIC}{_END}", r"what does \1 mean"),
    (r"^(?:what is (?:the|an?) )?(?:definition|explanation|concept) of\b", "what is"),
    (rf"^(?!wh|how)((?:[\w-]+ ){{0,3}}[\w-]+) (?:definition|explained){_END}", r"what is \1"),
    (rf"^what does the term {_TOPIC} mean{_END}", r"what does \1 mean"),
    (r"^what (?:do you think|(?:is|are) your (?:opinion|view|thought)s?) (?:about|of|on)\b", "your opinion on"),
)
_COMPARISONS: _Rewrites = (
    (
        rf"^how (?:are|do) {_TOPIC} and {_TOPIC} (?:differ(?:ent)?|compare)(?: from each other)?{_END}",
        r"what is \1 vs \2",
    ),
    (rf"^how (?:is|are|do|does) {_TOPIC} (?:differ(?:ent)? (?:from|than|to)|compare (?:to|with)) ", r"what is \1 vs "),
    (rf"^what (?:distinguishes|differentiates) {_TOPIC} from ", r"what is \1 vs "),
    (rf"^what makes {_TOPIC} different from ", r"what is \1 vs "),
    (rf"^(?:compare|comparison (?:of|between)) {_TOPIC} (?:and|with|to) ", r"what is \1 vs "),
    (rf"^(.{{0,30}}?)(?:the )?(?:\bmain )?(?:difference|distinction)s? between {_TOPIC} and ", r"\1\2 vs "),
    (rf"( vs\.? .{{1,80}})[,:] (?:what is the difference|how (?:do they differ|are they different)){_END}", r"\1"),
)
_CLAUSES: _Rewrites = (
    (r"(?<=\w) when (?=\w+ing\b|(?:i|you|we|it|they|my|an?|the)\b)", " while "),
    # Only single words are reordered: "green tea or coffee" is not "green coffee or tea".
    (rf"(?:(?<=, )|(?<= a )|(?<= an )|(?<= i ))([a-z]+) or (?:an? )?([a-z]+)(?= an? |{_END})", _in_order),
)
_QUESTIONS = (_HOW_TO, _YES_OR_NO, _REASONS, _DOERS, _FACTS, _LISTS, _DEFINITIONS, _COMPARISONS)
_REWRITES = tuple(
    (re.compile(pattern, re.IGNORECASE), replacement)
    for group in (_CONTRACTIONS, EXPRESSIONS, _COURTESIES, _REQUESTS, *_QUESTIONS, _CLAUSES)
    for pattern, replacement in group
)


def plain(prose: str) -> str:
    for pattern, replacement in _REWRITES:
        prose = pattern.sub(replacement, prose)
    return prose

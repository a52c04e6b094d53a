"""Differences between words that the entailment model is not trusted to see: it reads some opposites as synonyms."""

import re

from kvfence.semantic.meaning.english import ENDINGS, FUNCTION_WORDS, NEGATIONS, stem, stems, words

_SHARED_LETTERS = 4
_DERIVED = re.compile(r"(?<=...)(?:ers?|est|ly)$")
_DOUBLED = re.compile(r"(?<=(.))\1$")
# Words that say whether, when, where or how many, and so must match exactly.
_EXACT = NEGATIONS | words("""
    before after during since until till ago again already yet early late soon then today tomorrow yesterday
    january february march april may june july august september october november december
    monday tuesday wednesday thursday friday saturday sunday
    north south east west northern southern eastern western
    all both either always usually sometimes rarely seldom twice half double single
    first second third fourth fifth sixth seventh eighth ninth tenth last next previous
    thirteen fourteen fifteen sixteen seventeen eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety
    dozen hundred thousand million billion trillion
    or unless might
    non anti un de dis re pre post ex semi sub
""")
# Classes whose members all fit the same place in a sentence: particles, amounts, units, relatives, and what is done to
# an account or a system. A member may be part of a paraphrase ("give up" for "quit"), but never replaces another.
_CLOSED = stems("""
    over under above below up down off out inside outside behind back forward left right near far by per against
    every each only also too very more less most least few fewer many much enough other another same
    still now often once but if because than need require must
    minute hour day night week weekend month year decade century spring summer autumn winter morning afternoon evening
    inch foot feet yard mile meter metre centimeter kilometer km cm mm gram kilogram milligram kg mg ounce oz pound lb
    kilo kilometre centimetre
    liter litre ml gallon pint quart cup teaspoon tablespoon celsius fahrenheit kelvin dollar euro cent percent
    mother father mom dad parent son daughter child baby toddler teenager brother sister husband wife uncle aunt
    nephew niece cousin grandmother grandfather boyfriend girlfriend man woman boy girl
    install configure upgrade downgrade delete deactivate disable suspend pause cancel archive reset restart restore
    refund exchange renew block mute
""")
_ASPECTS = stems("age cost depth distance example height population price size weight width")
_NOT_SUPERLATIVES = words(
    "test rest chest guest pest nest forest harvest interest invest request suggest contest honest"
)
_OPPOSITES = """
    good/bad better/worse best/worst big/small large/little huge/tiny high/low tall/short long/brief wide/narrow
    thick/thin heavy/light deep/shallow fast/slow quick/slow hot/cold warm/cool wet/dry hard/soft difficult/easy
    complex/simple strong/weak rich/poor expensive/cheap new/old young/old bright/dark loud/quiet full/empty
    tight/loose clean/dirty safe/dangerous healthy/sick true/false correct/wrong real/fake positive/negative
    public/private happy/sad polite/rude alive/dead present/absent maximum/minimum max/min major/minor upper/lower
    top/bottom inner/outer front/rear odd/even horizontal/vertical senior/junior male/female
    increase/decrease raise/reduce rise/fall grow/shrink gain/lose win/loss add/remove plus/minus open/close
    start/stop begin/end enter/exit arrive/leave push/pull show/hide allow/forbid permit/ban accept/reject
    approve/deny enable/disable include/exclude import/export support/oppose succeed/fail success/failure pass/fail
    love/hate remember/forget buy/sell lend/borrow give/take send/receive teach/learn ask/answer cause/effect
    seek/avoid cause/prevent contain/lack
"""
# Alternatives that the model takes for synonyms, a class to a line. "=" joins the words for one member.
_ALTERNATIVES = """
    long=length=far=distance wide=width tall=height high deep=depth thick=thickness old=age heavy=weight often much
    area perimeter radius diameter circumference volume mass density weight
    speed acceleration momentum force energy=power voltage current resistance
    mean=average median mode variance
    revenue profit margin budget tax
    legal safe possible ethical healthy normal necessary common
    function structure history origin location
    purpose cause
    work make=made
    cause symptom=sign treat=treatment=cure=stop prevent=prevention diagnose=diagnosis
    sprain strain break=broken=fracture bruise dislocate burn
    bake boil steam fry roast grill poach freeze reheat
    sweet sour bitter salty spicy
    hot warm
    cold cool
    make=create=build maintain repair=fix replace clean store use
    read write edit print send share present
    wear bring=carry
"""


def _root(word: str) -> str:
    """Returns a root coarser than the stem ("bigger" is "big", "seller" is "sell"). Overmatching costs only a miss."""
    bare = _DERIVED.sub("", word)
    return _DOUBLED.sub("", stem(bare).removesuffix("e"))


_POLES = tuple(frozenset(_root(pair.split("/")[side]) for pair in _OPPOSITES.split()) for side in (0, 1))
_CLASSES = tuple(
    {stem(word): member for member in line.split() for word in member.split("=")}
    for line in _ALTERNATIVES.strip().splitlines()
)


def is_exact(word: str) -> bool:
    """Returns True for a word that can be neither replaced nor dropped: a number, a symbol, a negation, a date."""
    is_named = word in FUNCTION_WORDS and word not in ("has", "have")  # a function word used as a name: "a for loop"
    return is_named or not word.isalpha() or word in _EXACT or stem(word) in _EXACT


def is_closed(word: str) -> bool:
    return stem(word) in _CLOSED


def is_aspect(word: str) -> bool:
    """Returns True for a word that names the attribute asked about, and so cannot be dropped: "the height of"."""
    return stem(word) in _ASPECTS


def is_superlative(word: str) -> bool:
    return word in ("most", "least", "worst") or (word.endswith("est") and word not in _NOT_SUPERLATIVES)


def are_forms(one: str, other: str) -> bool:
    """Returns True for forms of one word, such as "investing" and "investment", but not "harmful" and "harmless"."""
    if one.endswith("eer") or other.endswith("eer"):  # "engineer" is a person, unlike "engineering"
        return False
    cuts = range(_SHARED_LETTERS, min(len(one), len(other)) + 1)
    return any(one[:cut] == other[:cut] and {one[cut:], other[cut:]} <= ENDINGS for cut in cuts)


def may_contrast(one: str, other: str) -> bool:
    """Returns True if two words, which are not forms of the same word, may be opposites or alternatives."""
    short, long = sorted((stem(one), stem(other)), key=len)
    # Words that differ in one part differ on purpose: "unlock", "ascend" and "descend", "employer" and "employee".
    shares_part = long.startswith(short[:_SHARED_LETTERS]) or long.endswith(short[-_SHARED_LETTERS:])
    if shares_part or (is_closed(one) and is_closed(other)):
        return True
    if any(len({members.get(short), members.get(long)} - {None}) == 2 for members in _CLASSES):
        return True
    roots = {_root(one), _root(other)}
    return len(roots) == 1 or all(roots & pole for pole in _POLES)

"""Everyday expressions, each with the plain way to say it. Words are paired one for one, so these would not match.

The model never sees the difference, so an expression that has a second sense does not belong here.
"""

# A word that may be part of a name matches in lower case only: "Entertainment Weekly".
_SAID_AS = {
    "about": r"regarding",
    "before": r"prior to",
    "cheaper": r"less expensive",
    "cheapest": r"least expensive",
    "contact": r"get in touch with|reach out to",
    "famous for": r"(?:best|well)[ -]known for",
    "for free": r"at no cost",
    "handle": r"(?:deal|cope) with",
    "happen": r"take place",
    "how long": r"how much time",
    "how often": r"how frequently",
    "if": r"whether",
    "improve": r"(?:get better|improve) at",
    "instead of": r"rather than|in place of",
    "latest": r"most recent",
    "made of": r"made (?:up|out) of|composed of",
    "near me": r"(?-i:nearby)(?=\W?$)|close to me",
    "need to": r"(?:have|has) to",
    "per day": r"(?:every|each) day|(?-i:daily|on a daily basis)(?=\W?$)",
    "per month": r"(?:every|each) month|(?-i:monthly)(?=\W?$)",
    "per week": r"(?:every|each) week|(?-i:weekly)(?=\W?$)",
    "per year": r"(?:every|each) year|(?-i:yearly|annually)(?=\W?$)",
    "prepare for": r"get ready for",
    "reduce": r"cut (?:down|back) on",
    "remove": r"get rid of",
    "should": r"ought to",
    "take care of": r"look after",
    "to": r"in order to",
    "twice": r"two times(?=\W?$| an? | per )",
    "without": r"with no",
}
# Before other nouns, these adjectives name a kind: "primary colors", "central bank".
_MAIN = "key|primary|principal|major|core|central|chief"
_ABSTRACT = "advantage|benefit|cause|characteristic|difference|feature|goal|idea|principle|purpose|reason|theme"

EXPRESSIONS = (
    *((rf"\b(?:{ways})\b", plain) for plain, ways in _SAID_AS.items()),
    (rf"(?<=the )(?:{_MAIN})(?= (?:{_ABSTRACT})s?\b)", "main"),
    (r"\b(?:am|is|are) ((?:\w+ ){0,3}?)(?:unable|not able) to ", r"can not \1"),
    (r"\b([45]\d\d) error\b", r"error \1"),
    (r"(?<=\w) (?:via|by using)\b", " with"),
)

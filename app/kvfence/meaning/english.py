"""What the second stage knows of English. Any word that is not listed here is content, and must be matched."""

import re


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def stem(word: str) -> str:
    """Inflections only: a fuller stemmer would join "universe" and "university"."""
    if not word.isalpha() or word in _NOT_INFLECTED:
        return word
    word = re.sub(r"(?<=...)(?<![su])s$", "", word)
    if (root := re.sub(r"(?<!e)ed$|ing$", "", word)) != word and len(root) > 1 and re.search("[aeiouy]", root):
        # "hoping" is from "hope", and "hopping" from "hop"
        word = root + "e" if _SHORT.fullmatch(root) else re.sub(r"(?<=..)([bgmnprt])\1$", r"\1", root)
    if len(word) > 3 and not _SHORT.fullmatch(word[:-1]):
        word = word.removesuffix("e")
    return re.sub(r"(?<=..)y$", "i", word).replace("isation", "ization")


def _groups(text: str) -> dict[str, str]:
    return {stem(word): stem(group.split()[0]) for group in text.split(",") for word in group.split()}


def _impersonal(found: re.Match[str]) -> str:
    """The "you" of "How do you reset your password?" is anyone."""
    return "how can i " + re.sub(r"\byour", "my", found[1])


_SHORT = re.compile(r"[^aeiou]*[aeiou][^aeiouwxy]")
_NOT_INFLECTED = words("news https windows goods evening ios rails canvas")

ARTICLES = words("a an the some any")
AUXILIARIES = words("is are am was were be been being do does did has have had can could would will shall should")
PREPOSITIONS = words("of in on at for about to into from with as")
PRONOUNS = words("i me my myself we our you your yourself it its they them their he him his she her someone anyone")
QUESTION_WORDS = words("what which how why when where who whom")
FILLERS = words("please kindly really actually exactly just ever that there and so hi hello hey thanks")
FUNCTION_WORDS = ARTICLES | AUXILIARIES | PREPOSITIONS | PRONOUNS | QUESTION_WORDS | FILLERS

# Content that narrows nothing, so that the other question may lack it.
IDLE = frozenset(map(stem, words("thing possible own truly basically properly effectively successfully main major")))
# Verbs that are their own nouns: "install Docker" is "Docker install".
ACTIONS = frozenset(map(stem, words("install setup configure use reset update upgrade download backup fix")))
NEGATIONS = words("not no never without none nor neither except")
# Endings that change a word's part of speech and not its subject, unlike -less, -er, -ee or -est.
ENDINGS = {""} | words("""
    e y ed ing s es al ly ally ion ions ation ations ment ments ance ence ness ity ic ical ful t ce n
""")
NUMBERS = {
    word: str(number)
    for number, word in enumerate(re.split(" ", "zero one two three four five six seven eight nine ten eleven twelve"))
}
SYNONYMS = _groups("""
    best good top great greatest finest, big large, biggest largest, quick quickly fast rapidly, quickest fastest,
    easy easily simple, easiest simplest, near nearby, nearest closest, latest newest, now currently current,
    buy purchase, start begin, get obtain acquire, make create, improve enhance, reduce decrease,
    fix repair resolve, delete remove erase, choose pick, stop quit cease, avoid prevent, use utilize usage,
    need require,
    price cost, movie film, photo picture image pic, website site, app application, phone smartphone,
    child children kid, person people, man men, woman women, car automobile, doctor physician, tip advice suggestion,
    advantage benefit pro, disadvantage drawback downside con, difference differ different,
    happen occur, mean meant, important significant, favorite favourite, color colour, recover retrieve,
    recommend suggest recommendation, opinion view thought think, prepare preparation, install installation,
    configure configuration, convert conversion, compare comparison, translate translation, migrate migration,
    summarize summarise summary, calculate compute, math maths mathematics, lose loss, kind type,
    increase boost, learn learnt, speak spoken, eat consume, help assist, effect impact affect,
    hard difficult, hardest toughest, cheap inexpensive, famous renowned, worldwide global,
    method technique, show display, change modify, forget forgot forgotten, info information, doc documentation,
    corporation corp, citation reference,
    database db dbs, javascript js, kubernetes k8s, repository repo, directory folder, advertisement ad, tv television,
    km kilometer kilometre, kg kilogram, cm centimeter centimetre, meter metre, lb lbs, percent %
""")

# Applied in order to a question, so that the usual ways of asking one thing read alike.
REWRITES = tuple(
    (re.compile(pattern, re.IGNORECASE), replacement)
    for pattern, replacement in (
        (r"\bcan(?:'t|not)\b", "can not"),
        (r"\bwon't\b", "will not"),
        (r"n't\b", " not"),
        (r"\b(what|who|where|when|why|how|it|that|there|he|she)'s\b|\b(what)s\b", r"\1\2 is"),
        (r"'(?:re|m)\b", " are"),
        (r"'ve\b", " have"),
        (r"'ll\b", " will"),
        (r"(?<=s)'(?= )", "'s"),
        (r"^(?:please,? )?(?:can|could|would) (?:you|someone|anyone) (?:please )?(?=tell|explain|give|show|list)", ""),
        (r"^(?:please,? )?(?:tell me|show me|explain|do you know|i (?:want|would like) to know) (?=wh|how)", ""),
        (r"^(?:please,? )?(?:tell me about|tell me|give me|show me|explain|describe|define) ", "what "),
        (r"^(?:find(?: me)?|search(?: for)?(?! with| and| only| in)|give(?! me| up)|list(?: of)?) (?=\w+ \w)", ""),
        (r"\b(?:overview|explanation|definition) of\b", "what"),
        (r"^(?!wh|how)(\S+ .+) (?:explained|explanation|overview)$", r"what \1"),
        (r"^(?!wh|how)(\S+ .+) (?:guide|how-to)$", r"how \1"),
        (r"(?<=\ws) list$", ""),
        (r"^convert (?=\d)", ""),
        (r"° ?F\b|\bdegrees fahrenheit\b", " fahrenheit"),
        (r"° ?C\b|\bdegrees celsius\b", " celsius"),
        (r"(?<=[a-z]) in (?=(?:celsius|fahrenheit|miles|km|kilomet|met[er]|feet|inches|pounds|kg)\w*$)", " to "),
        (r"^how (?:do|can|would|should) you (?!feel|know|like|think|work|see)(\w+ \w.*)", _impersonal),
        (r"\b(how|where|what|when) (?:do|does|can|could|should|would) (?:one|a person|someone)\b", r"\1 can i"),
        (
            r"^(?:(?:what|which) (?:is|are|would be) )?(?:(?:the|a|some|of|best|good|most|effective) ){0,5}"
            r"(?:ways?|steps|methods?|tips) (?:to|of|for|on)\b",
            "how to",
        ),
        (r"^what (?:can|should|do) i do to\b", "how to"),
        (r"^is (?:it possible|there (?:a|any) way) to\b", "can i"),
        (r"^what (?:is|are) the reasons? (?:why|that|for|behind)\b", "why"),
        (r"^what (?:is meant by|is the meaning of) (.{1,80}?)\W*$", r"what does \1 mean"),
        (r"^what (?:do you|is your) (?:think|opinion|view|take) (?:about|of|on)\b", "what your opinion on"),
        (r"^what are your (?:views|thoughts) (?:about|of|on)\b", "what your opinion on"),
        (r"\bwhat does it feel like\b", "what is it like"),
        (r"\bget rid of\b", "remove"),
        (r"\bmake money\b", "earn money"),
        (r"\b(?:some|few) of the\b", "some"),
        (r"\b(?:deal|cope) with\b", "handle"),
        (r"\b(?:get better at|improve (?:on|upon))\b", "improve"),
        (r"^how (?:can|do|should) i (?:go about|best)\b", "how to"),
        (r"^how (?:is|are) (.{1,80}) different (?:from|than|to) ", r"what \1 vs "),
        (r"^how (?:do|does) (.{1,80}) differ from ", r"what \1 vs "),
        (r"^what (?:(?:will|would) happen )?(?=if )", "what happens "),
        (r"\bin order to\b", "to"),
        (r"\bright now\b", "now"),
        (r"\bmost recent\b", "latest"),
        (r"\b(?:have|has|need|needs) to\b", "must"),
        (r"^(?:compare|(.{0,30}?)differences? between) (.{1,80}?) (?:and|with|vs|versus) ", r"\1\2 vs "),
        (r"\b((?:vs|versus)\b.{1,80}) (?:compared|comparison|differences?)$", r"\1"),
        (r"^how (?:tall|high) (is|are|was)\b", r"what \1 the height of"),
        (r"\b(?:turn|switch) on\b", "enable"),
        (r"\b(?:turn|switch) off\b", "disable"),
        (r"\b(?:the )?year (?=\d{4}\b)", ""),
        (r"\bwithin (?=th(?:e|is) )", "in "),
        (r"(?<=\w) (?:by )?using\b", " with"),
        (r"\b(which|the best) one\b", r"\1"),
    )
)

"""English word lists and stemming for comparing questions. Any word outside FUNCTION_WORDS is a content word."""

import re

_PLURAL = re.compile(r"(?<=...)(?<![su])s$")
_ED_OR_ING = re.compile(r"(?<!e)ed$|(?<!eer)ing$")
_VOWEL = re.compile("[aeiouy]")
_DOUBLED = re.compile(r"(?<=..([bgmnprt]))\1$")
_BRITISH_IS = re.compile(r"(?<=....)is(?=$|ation)")
_FINAL_Y = re.compile(r"(?<=..)y$")


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def stem(word: str) -> str:
    """Removes inflections only: a fuller stemmer would join "universe" and "university"."""
    if not word.isalpha() or word in _NOT_INFLECTED:
        return word
    word = _PLURAL.sub("", word)
    if (root := _ED_OR_ING.sub("", word)) != word and len(root) > 1 and _VOWEL.search(root):
        # "hoping" is from "hope", and "hopping" from "hop"
        word = root + "e" if _SHORT.fullmatch(root) else _DOUBLED.sub("", root)
    if len(word) > 3 and not _SHORT.fullmatch(word[:-1]):
        word = word.removesuffix("e")
    return _FINAL_Y.sub("i", _BRITISH_IS.sub("iz", word))


def stems(text: str) -> frozenset[str]:
    return frozenset(map(stem, text.split()))


def is_past(word: str) -> bool:
    return word in _PASTS or bool(_REGULAR_PAST.fullmatch(word))


def is_participle(word: str) -> bool:
    return word in _PARTICIPLES or bool(_REGULAR_PAST.fullmatch(word))


def key(word: str) -> str:
    """Returns a key that is equal for a word's inflections and its listed synonyms."""
    root = _NUMBERS.get(word) or stem(word)
    return _SYNONYMS.get(root, root)


def keys(text: str) -> frozenset[str]:
    return frozenset(map(key, text.split()))


def base_form(participle: str) -> str:
    """Returns an irregular participle's base form. A regular one already has its verb's stem, and is unchanged."""
    return _PARTICIPLES.get(participle, participle)


def verb_key(participle: str) -> str:
    return key(base_form(participle))


def _groups(text: str) -> dict[str, str]:
    return {stem(word): stem(group.split()[0]) for group in text.split(",") for word in group.split()}


_SHORT = re.compile(r"[^aeiou]*[aeiou][^aeiouwxy]")
_NOT_INFLECTED = words("news https windows goods evening ios rails canvas")

ARTICLES = words("a an the some any")
AUXILIARIES = words("is are am was were be been being do does did has have had can could would will shall should")
PREPOSITIONS = words("of in on at for about to into from with as")
PRONOUNS = words("i me my myself we our you your yourself it its they them their he him his she her someone anyone")
SUBJECTS = words("i you we he she they")
QUESTION_WORDS = words("what which how why when where who whom")
FILLERS = words("please kindly really actually exactly just ever that there and so hi hello hey thanks")
FUNCTION_WORDS = ARTICLES | AUXILIARIES | PREPOSITIONS | PRONOUNS | QUESTION_WORDS | FILLERS

# Content words that do not narrow a question, so the other question may lack them.
IDLE = stems("thing possible own truly basically properly effectively successfully")
# Verbs whose participle is their plain form.
UNCHANGING = words("become come cost cut hit hurt let put quit read run set shut split spread")
NEGATIONS = words("not no never without none nor neither except")
# Endings that change a word's part of speech and not its subject, unlike -less, -er, -ee or -est.
ENDINGS = {""} | words("""
    e y ed ing s es al ly ally ion ions ation ations ment ments ance ence ness ity ic ical ful t ce n
    als en ication ications ison iance ying ling led
""")
_REGULAR_PAST = re.compile(r"[^\Waeiouy]*[aeiouy]\w*(?<!e)ed")
_IRREGULAR_VERBS = tuple(
    forms.split("/")
    for forms in words("""
        beat/beat/beaten become/became/become begin/began/begun bite/bit/bitten break/broke/broken bring/brought/brought
        build/built/built buy/bought/bought catch/caught/caught choose/chose/chosen come/came/come draw/drew/drawn
        drive/drove/driven eat/ate/eaten feed/fed/fed fight/fought/fought find/found/found get/got/gotten
        give/gave/given go/went/gone grow/grew/grown hold/held/held keep/kept/kept know/knew/known lead/led/led
        leave/left/left lose/lost/lost make/made/made pay/paid/paid run/ran/run say/said/said see/saw/seen
        sell/sold/sold send/sent/sent sing/sang/sung speak/spoke/spoken steal/stole/stolen take/took/taken
        teach/taught/taught tell/told/told win/won/won write/wrote/written
        fall/fell/fallen fly/flew/flown forget/forgot/forgotten freeze/froze/frozen hide/hid/hidden meet/met/met
        rise/rose/risen shrink/shrank/shrunk sink/sank/sunk spend/spent/spent throw/threw/thrown wear/wore/worn
    """)
)
_PASTS = frozenset(past for base, past, _ in _IRREGULAR_VERBS if past != base)
_PARTICIPLES = {participle: base for base, _, participle in _IRREGULAR_VERBS if participle != base}
_NUMBERS = {
    word: str(number)
    for number, word in enumerate(re.split(" ", "zero one two three four five six seven eight nine ten eleven twelve"))
}
# Only everyday synonyms are listed. The model finds the rest, but rates several of these no closer than opposites.
_SYNONYMS = _groups("""
    best top, big large, biggest largest, quick quickly fast, quickest fastest, easy easily simple,
    easiest simplest, hard difficult, nearest closest, latest newest, buy purchase, start begin, get obtain,
    make create, improve enhance, reduce decrease, fix repair resolve, delete remove, choose pick, stop quit,
    avoid prevent, need require, change modify, price cost, movie film, photo picture image, website site,
    app application, have has, child children kid, person people, man men, woman women, tip advice suggestion,
    suggest recommend, write compose, restart reboot,
    advantage benefit pro, disadvantage drawback con, happen occur, kind type, favorite favourite, color colour,
    usually typically normally generally, allow permit, mandatory compulsory, luggage baggage,
    airplane aeroplane, tv television, fridge refrigerator, math maths mathematics,
    center centre, theater theatre, gray grey, license licence, defense defence, analyze analyse, program programme,
    km kilometer kilometre, cm centimeter centimetre, meter metre, liter litre, kg kilogram kilo, mg milligram, oz ounce
""")

"""Which questions the semantic cache compares at all."""

import re
import unicodedata

from kvfence.semantic.meaning.wording import FUNCTION_WORDS, words

MAX_CHARACTERS = 2000
_MAX_KEYWORDS = 8
_WORD = re.compile(r"(?<![\w./-])[^\W\d_]+(?![\w/-]|\.\w)")
_ALSO_FOREIGN = words("a i in on an am as do me to so was will is of for at we be by my s t d m die also has her")
_FOREIGN = words("""
    el la los las una uno un que qué como cómo cuál cual donde dónde cuando quien por para con del es mi puedo y de
    le les une des du est sont je mon ma mes quel quelle quoi pourquoi où dans avec pour sur pas et au aux il vous
    der das den dem ein eine einen ist sind ich mein meine wie wo wer warum und nicht mit von für auf zu kann bitte
    di che della sono posso perché cosa è gli non o um uma não qual meu minha onde em da você
    het een van ik hoe wat waar niet mijn zijn voor hur vad jag och är att hvordan hvad hva jeg og ikke
    jak jest nie się czy jaka na je jsem mikä miten hogyan bir ve nasıl nedir için ne este cum și
    apa yang bagaimana saya dan cara untuk dengan ang ng mga ano kya hai kaise ka ki mein ni ya
""")


def is_comparable(text: str) -> bool:
    """Returns True for short English text. A few keywords count as English unless they have accents."""
    if len(text) > MAX_CHARACTERS:
        return False
    text = unicodedata.normalize("NFC", text)  # a combining accent would not count as a letter
    accented = {letter for letter in text if letter.isalpha() and not letter.isascii()}
    if not all(unicodedata.name(letter, "").startswith("LATIN") for letter in accented):
        return False
    found = _WORD.findall(text.lower())
    english = sum(word in FUNCTION_WORDS and word not in _ALSO_FOREIGN for word in found)
    # Past the first word, a capital marks a name: "Las Vegas".
    foreign = sum(word in _FOREIGN for word in _WORD.findall(text[:2].lower() + text[2:]))
    if english or foreign:
        return 2 * english > foreign
    has_grammar = not _ALSO_FOREIGN.isdisjoint(found)
    return any(map(str.isalpha, text)) and not accented and (has_grammar or len(found) <= _MAX_KEYWORDS)

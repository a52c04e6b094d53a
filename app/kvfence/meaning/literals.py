"""The parts of a question that must recur letter for letter: quoted text, code, and text that is itself the subject."""

import re

_QUOTED = re.compile(r"""```.*?```|`[^`]+`|"[^"]+"|(?<!\w)'[^']+'(?!\w)|(?<=\n).+""", re.DOTALL)
_CODE = re.compile(
    r"""
    [={}\[\]<>|&^*\\] | \w\( | ^[-+/]$ | ^--?[A-Za-z]       # operators, calls and options
    | \d! | ^[a-z][-+/]\w$ | \d\)?[-+/]\( | \d\)[-+/]       # arithmetic
    | ^[.:;!?/]+$ | ^[:!?/]. | ^\.[./] | \d(?:"|'(?!s))     # punctuation that ends no word: ../ :wq 5'
    """,
    re.VERBOSE,
)
_FINAL_STOP = re.compile(r"(?:(?<=[^\s.])\.+|\s?\?+)$")
# In these tasks the wording is the subject, down to the last article. "PDF to Word for free" is no such task.
_ABOUT_WORDING = re.compile(
    r"""\b(?:
    translate | proofread | rewrite | rephrase | paraphrase | spell | repeat | echo | say | grammatical\w*
    | rhymes? | synonyms? | antonyms? | pronounce | pronunciation | etymology | (?:upper|lower)case
    | (?:tense|plural)\ of | (?<!to\ )word\ for | is\ this\ (?:correct|right) | (?:this|the|following)\ sentence
    | (?:fix|check|correct)\ (?:\w+\ )?(?:grammar|spelling) | (?:many|count\ the)\ (?:words|letters|characters)
    )\b""",
    re.IGNORECASE | re.VERBOSE,
)


def split_literals(text: str) -> tuple[tuple[str, ...], str]:
    """The literals, and the prose with a placeholder for each."""
    literals = [found.strip("\"'`") for found in _QUOTED.findall(text)]
    if not literals and _ABOUT_WORDING.search(text):
        task, _, subject = text.partition(":")
        return ((subject.strip(),), task) if subject else ((text,), "")
    chunks = _FINAL_STOP.sub("", _QUOTED.sub(" _quoted_", text).strip()).split()
    if code := [place for place, chunk in enumerate(chunks) if _CODE.search(chunk)]:
        # An operator that stands alone takes its operands with it.
        start = max(0, code[0] - (len(chunks[code[0]]) <= 2))
        end = code[-1] + 1 + (len(chunks[code[-1]]) <= 2)
        literals.append(" ".join(chunks[start:end]))
        chunks[start:end] = ["_code_"]
    return tuple(literals), " ".join(chunks)

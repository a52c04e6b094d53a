"""Decides which differences in wording the entailment model may judge. It is known to overlook the others."""

from itertools import product

from kvfence.semantic.meaning import contrast
from kvfence.semantic.meaning.alignment import Alignment, Terms
from kvfence.semantic.meaning.question import Question, Term

# These limits also bound what an attacker can add to a common question, even if the model is misled.
_MAX_OWN_WORDS = 3
_MAX_ADDED_WORDS = 2
# Among more shared words than this, the model does not notice that a moved phrase belongs to another.
_MAX_REARRANGED_WORDS = 6


def may_be_rewording(one: Question, other: Question, found: Alignment) -> bool:
    fewer, more = sorted((found.only_left, found.only_right), key=len)
    if len(more) > min(_MAX_OWN_WORDS, len(fewer) + _MAX_ADDED_WORDS):
        return False
    if not found.left or one.sentences != other.sentences or any(map(_is_fixed, (*fewer, *more))):
        return False
    if _changes_task(one, other, found) or (found.has_moved and len(found.left) > _MAX_REARRANGED_WORDS):
        return False
    return _may_replace(fewer, more) if fewer else not any(map(_narrows, more))


def _is_fixed(term: Term) -> bool:
    return term.is_name or term.is_unit or contrast.is_exact(term.word)


def _changes_task(one: Question, other: Question, found: Alignment) -> bool:
    """Detects a changed command, which the model overlooks: "Draft a policy", "Summarize the policy"."""
    sides = ((one, found.only_left), (other, found.only_right))
    opened_otherwise = [question for question, own in sides if own and own[0].opens]
    return len(opened_otherwise) == 1 and opened_otherwise[0].is_command


def _may_replace(ours: Terms, theirs: Terms) -> bool:
    if len(ours) == len(theirs) == 1 and any(contrast.is_closed(term.word) for term in (*ours, *theirs)):
        return False
    if len({any(contrast.is_superlative(term.word) for term in terms) for terms in (ours, theirs)}) > 1:
        return False
    return not any(contrast.may_contrast(one.word, other.word) for one, other in product(ours, theirs))


def _narrows(added: Term) -> bool:
    """Returns True if the added word may change the answer, as "briefly", "only" and "cost" do."""
    return added.word.endswith("ly") or contrast.is_closed(added.word) or contrast.is_aspect(added.word)

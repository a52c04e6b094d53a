"""Finds known injection phrases in text, through their usual disguises, in linear time."""

from kvfence.sanitize.signatures.catalog import Signature, builtin_signatures
from kvfence.sanitize.signatures.matcher import Match, SignatureSet
from kvfence.sanitize.signatures.patterns import check_pattern

__all__ = ["Match", "Signature", "SignatureSet", "builtin_signatures", "check_pattern"]

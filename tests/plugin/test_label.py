"""The gateway writes a label into each salt, and the plugin reads it."""

import pytest

from kvfence.auth.scope import labelled_salt
from kvfence_vllm.label import UNLABELLED, Label, label_of

SALT = labelled_salt(bytes(32), "a" * 16, 10**9, 1)


def test_the_gateways_label_is_read_back_and_fits_at_its_longest():
    salt = labelled_salt(bytes(32), "f" * 16, 10**10, 1000, 10**9)
    assert (label_of(salt), len(salt) <= 128) == (Label("f" * 16, 10**6, 10**9, 10**10), True)
    assert label_of(labelled_salt(bytes(32), "f" * 16, 0, 0.001)).weight == 1


def test_a_label_is_read_behind_a_schedulers_own_text():
    assert label_of(f"prefix-lm:{'0' * 64}:{SALT}") == label_of(f'["prefix", "{SALT}"]') == label_of(SALT) != UNLABELLED


@pytest.mark.parametrize(
    "salt", [None, "", "f" * 64, SALT + "\n", SALT.replace("-1000-", "-0-"), SALT.replace("kvf1", "kvf2")]
)
def test_any_other_salt_is_unlabelled(salt):
    assert label_of(salt) is UNLABELLED

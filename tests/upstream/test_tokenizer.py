import pytest
import tokenizers

from kvfence.policy import DEFAULT_ENTAILMENT_MODEL
from kvfence.upstream.tokenizer import Tokenizer
from kvfence.upstream.vocabularies import model_file

BPE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize(("model", "kind"), [(BPE_MODEL, "BPE"), (DEFAULT_ENTAILMENT_MODEL, "Unigram")])
def test_the_word_cache_is_turned_off(model, kind, monkeypatch):
    sizes = []
    monkeypatch.setattr(getattr(tokenizers.models, kind), "_resize_cache", lambda _, size: sizes.append(size))
    Tokenizer(model_file(model, "tokenizer.json"))
    assert sizes == [0]


def test_a_word_is_split_afresh_each_time():
    tokenizer = Tokenizer(model_file(BPE_MODEL, "tokenizer.json"))
    before = tokenizer.ids("Zorblatt")
    tokenizer._tokenizer.model.end_of_word_suffix = "§"  # A cached word would keep its tokens despite this.
    assert tokenizer.ids("Zorblatt") != before


@pytest.mark.parametrize(
    ("text", "most_added"), [("A harbour's ships, and their cargo. " * 6000, 0), ("漢" * 140_000, 2)], ids=["en", "zh"]
)
def test_a_long_text_is_counted_in_pieces(text, most_added):
    tokenizer = Tokenizer(model_file(BPE_MODEL, "tokenizer.json"))
    assert 0 <= tokenizer.count([text]) - len(tokenizer.ids(text, special=False)) <= most_added


def test_another_kind_of_file_is_refused(tmp_path):
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(ValueError, match="not a tokenizer"):
        Tokenizer(tmp_path / "tokenizer.json")

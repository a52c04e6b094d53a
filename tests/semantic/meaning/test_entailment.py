import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvfence.errors import ConfigError
from kvfence.policy import DEFAULT_ENTAILMENT_MODEL
from kvfence.semantic.meaning.entailment import EntailmentModel
from kvfence.upstream.vocabularies import model_file

# Entailment and contradiction, as transformers 5.19 computes them from the same checkpoint. The last is 127 tokens.
REFERENCE = [
    ("Who wrote Jaws?", "Who directed Jaws?", 0.5925, 0.0586),
    ("How is asthma diagnosed?", "How is malaria prevented?", 0.0001, 0.9981),
    ("bitter", "sour", 0.4859, 0.0042),
    ("The shop is open. " * 12 + "It rains.", "The shop is busy. " * 12 + "Snow", 0.0024, 0.9649),
]


@pytest.fixture
def folder(tmp_path):
    for name in ("tokenizer.json", "model.safetensors"):
        (tmp_path / name).symlink_to(model_file(DEFAULT_ENTAILMENT_MODEL, name))
    (tmp_path / "config.json").write_bytes(model_file(DEFAULT_ENTAILMENT_MODEL, "config.json").read_bytes())
    return tmp_path


def configure(folder, **changes):
    config = folder / "config.json"
    config.write_text(json.dumps({**json.loads(config.read_text()), **changes}))


def test_the_graph_computes_what_transformers_does_on_any_thread(model):
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda row: model.read([row[:2]])[0], REFERENCE))
    for odds, (*_, entailment, contradiction) in zip(found, REFERENCE, strict=True):
        assert (odds.entailment, odds.contradiction) == pytest.approx((entailment, contradiction), abs=0.003)


def test_pairs_that_share_a_run_do_not_affect_each_other(model):
    together = model.read([row[:2] for row in REFERENCE])
    assert [reading.entailment for reading in together] == pytest.approx([row[2] for row in REFERENCE], abs=0.003)


def test_texts_are_read_to_their_end_or_not_at_all(model):
    text = "The shop is open. " * 13
    assert model.read([("a", "b"), (text, text)]) is None


def test_a_folder_loads_and_its_labels_are_found_by_name(folder):
    configure(folder, id2label={"0": "ENTAILMENT", "1": "NEUTRAL", "2": "CONTRADICTION"})
    premise, hypothesis, _, first_output = REFERENCE[1]
    [reading] = EntailmentModel(str(folder)).read([(premise, hypothesis)])
    assert reading.entailment == pytest.approx(first_output, abs=0.003)


@pytest.mark.parametrize(
    "change", [{"model_type": "roberta"}, {"conv_kernel_size": 3}, {"id2label": {"0": "negative", "1": "positive"}}]
)
def test_another_kind_of_model_is_refused(folder, change):
    configure(folder, **change)
    with pytest.raises(ConfigError, match="is not a DeBERTa-v3 model for natural language inference"):
        EntailmentModel(str(folder))


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_missing_or_broken_file_says_what_is_wrong(folder, name):
    (folder / name).unlink()
    with pytest.raises(ConfigError, match=f"has no {name}"):
        EntailmentModel(str(folder))
    (folder / name).write_text("cut short")
    with pytest.raises(ConfigError, match="cannot be run"):
        EntailmentModel(str(folder))

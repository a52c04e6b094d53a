import subprocess
import sys

import pytest

from kvfence.cli.calibrate.command import calibrate
from kvfence.cli.calibrate.pairs import Pair, read_pairs
from kvfence.cli.calibrate.rates import ScoredPair, recommend
from kvfence.errors import ConfigError
from kvfence.policy import DEFAULT_ENTAILMENT_MODEL
from kvfence.semantic.meaning import DEFAULT_THRESHOLD
from kvfence.semantic.meaning.weights import BUILT_IN, Weights

THINGS = ("chair", "lamp", "desk", "sofa", "rug", "shelf", "bed", "mirror", "clock", "table")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        '{"a": "café, hot", "b": "x", "same": true}\r\n\r\n{"b": "z", "a": "y", "same": 0}',
        '[{"a": "café, hot", "b": "x", "same": "yes"},\n{"a": "y", "b": "z", "same": "no"}]',
        'id,Question 1,Question 2,is_duplicate\n7,"café, hot",x,1.0\n8,y,z,0\n,,,\n',
        "sep=;\r\nOur pairs;;\r\n\r\nLabel;A;B\r\nTRUE;café, hot;x\r\nFALSE;y;z\r\n",
        "a|b|same\ncafé, hot|x|1E+00\ny|z|0.00E+00\n",
        "café, hot\tx\tsame\ny\tz\tdifferent\n",
    ],
)
def test_files_are_read_as_people_save_them(tmp_path, text, encoding):
    (tmp_path / "pairs").write_bytes(text.encode(encoding))
    assert read_pairs(tmp_path / "pairs") == [Pair("café, hot", "x", True), Pair("y", "z", False)]


@pytest.mark.parametrize(("text", "encoding", "rows"), [("a\u200bb", "utf-8", 1), ("é", "cp1252", 50)])
def test_odd_text_is_not_taken_for_another_encoding(tmp_path, text, encoding, rows):
    (tmp_path / "pairs").write_bytes(("a,b,same\n" + f"{text},{text} z,1\n" * rows).encode(encoding))
    assert read_pairs(tmp_path / "pairs") == [Pair(text, f"{text} z", True)] * rows


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no pairs"),
        ("a,b,same\n", "no pairs"),
        ("a,b,same\nx,y,1\nx,y,maybe\n", "line 3 has no clear label"),
        ("a,b,same\nx,,1\n", "line 2 lacks a question"),
        ("same,a,b\n1,x, really,y\n", "line 2 has too many cells"),
        ('a,b,same\n"x,y,1\nx,z,0\n', "line 2 cannot be read"),
        ('{"a": "x", "b": "y", "same": 1}\n{"a"', "line 2 is not JSON"),
    ],
)
def test_a_bad_file_names_the_cause(tmp_path, text, cause):
    (tmp_path / "pairs").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        read_pairs(tmp_path / "pairs")


def test_the_advice_keeps_wrong_hits_out():
    assert recommend([ScoredPair(True, 0.91, True, 0), ScoredPair(False, 0.87, True, 0)]) == 0.9
    assert recommend([ScoredPair(True, 0.91, True, 0), ScoredPair(False, 0.999, True, 0)]) is None


def test_one_kind_of_pair_gives_no_advice(tmp_path, capsys):
    (tmp_path / "pairs.csv").write_text("a,b,same\nWhat is DNS?,What's DNS?,1\n")
    calibrate(tmp_path / "pairs.csv")
    assert "A recommendation needs both" in capsys.readouterr().out


def test_the_command_shows_rates_with_and_without_the_second_stage(tmp_path, capsys):
    (tmp_path / "pairs.csv").write_text(
        "a,b,same\nHow do I lock my account?,How can I lock my account?,1\nParis to Rome,Rome to Paris,0\n"
    )
    calibrate(tmp_path / "pairs.csv")
    shown = " ".join(capsys.readouterr().out.split())
    assert "(default) 100.0% 0.0% 100.0% 100.0%" in shown
    assert f"Recommended: semantic: {{threshold: {DEFAULT_THRESHOLD}}}" in shown


def test_the_command_judges_with_the_entailment_model_that_it_is_given(tmp_path, capsys):
    pairs = tmp_path / "pairs.csv"
    pairs.write_text("a,b,same\nWhy are diamonds so expensive?,Why are diamonds so costly?,1\n")
    for name, recall in ((DEFAULT_ENTAILMENT_MODEL, "100.0%"), ("null", "0.0%")):
        calibrate(pairs, entailment_model=name)
        assert f"(default) {recall}" in " ".join(capsys.readouterr().out.split())
    with pytest.raises(ConfigError, match="--entailment-model names a folder that does not exist"):
        calibrate(pairs, entailment_model="/no/such/model")


@pytest.mark.parametrize("package", ["numpy", "onnx", "onnxruntime", "safetensors", "tokenizers"])
def test_a_missing_extra_says_what_to_install(tmp_path, package):
    (tmp_path / "pairs.csv").write_text("a,b,same\nx,y,1\n")
    program = f"import sys; sys.modules[{package!r}] = None; from kvfence.cli.main import main; main()"
    ran = subprocess.run([sys.executable, "-c", program, "calibrate", "pairs.csv"], cwd=tmp_path, capture_output=True)
    assert ran.returncode != 0
    assert b"pip install '.[semantic]'" in ran.stderr
    assert b"Traceback" not in ran.stderr


def house_style(path):
    """In this shop "will" and "did" ask the same, and "can" and "do" do not. The built-in weights hold the opposite."""
    things = [f"{colour} {thing}" for colour in ("red", "blue", "green", "old", "new", "big") for thing in THINGS]
    rows = [f"When will the {it} ship?,When did the {it} ship?,1" for it in things]
    rows += [f"How do I return the {it}?,How can I return the {it}?,0" for it in things]
    path.write_text("\n".join(["a,b,same", *rows]))
    return path


@pytest.mark.parametrize("model", [DEFAULT_ENTAILMENT_MODEL, "null"])
def test_fitted_weights_follow_the_operators_labels_on_other_pairs(tmp_path, capsys, model):
    fitted, others = tmp_path / "weights.json", tmp_path / "others.csv"
    calibrate(house_style(tmp_path / "pairs.csv"), entailment_model=model, fit=fitted)
    assert "With the new weights" in capsys.readouterr().out
    others.write_text(
        "When will the vase ship?,When did the vase ship?,1\nHow do I return the vase?,How can I return the vase?,0"
    )
    for weights, shown in ((None, "0.0% 100.0%"), (fitted, "100.0% 0.0%")):
        calibrate(others, entailment_model=model, weights=weights)
        assert f"(default) {shown}" in " ".join(capsys.readouterr().out.split())


def test_weights_of_other_models_are_pointed_out(tmp_path, capsys):
    (tmp_path / "pairs.csv").write_text("x,y,1")
    for model in (DEFAULT_ENTAILMENT_MODEL, "null"):
        calibrate(tmp_path / "pairs.csv", entailment_model=model, weights=BUILT_IN)
        assert ("fitted with other models" in capsys.readouterr().out) == (model == "null")


def test_a_fit_that_cannot_work_stops_at_once_and_overwrites_nothing(tmp_path):
    pairs = house_style(tmp_path / "pairs.csv")
    for target in (pairs, tmp_path, tmp_path / "absent" / "weights.json"):
        with pytest.raises(ConfigError, match="--fit must name a file"):
            calibrate(pairs, fit=target)
    assert pairs.read_text().startswith("a,b,same")
    pairs.write_text("x,y,1\nx,z,0")
    with pytest.raises(ConfigError, match="--fit needs at least 50"):
        calibrate(pairs, fit=tmp_path / "weights.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_weights_are_read_as_an_editor_saves_them(tmp_path, encoding):
    (tmp_path / "weights.json").write_text(BUILT_IN.read_text("utf-8"), encoding, newline="\r\n")
    assert Weights.load(tmp_path / "weights.json", "") == Weights.load(BUILT_IN, "")


@pytest.mark.parametrize("text", ["", "[]", "[" * 100_000, '{"format": 1, "models": "", "scorers": {}}'], ids=range(4))
def test_a_file_that_holds_no_weights_is_refused(tmp_path, text):
    (tmp_path / "weights.json").write_text(text)
    with pytest.raises(ConfigError, match="--weights is not a file that"):
        Weights.load(tmp_path / "weights.json", "--weights")

import subprocess
import sys

import pytest

from kvfence.cli.calibrate.command import calibrate
from kvfence.cli.calibrate.pairs import Pair, read_pairs
from kvfence.cli.calibrate.rates import ScoredPair, recommend
from kvfence.errors import ConfigError
from kvfence.policy import DEFAULT_ENTAILMENT_MODEL
from kvfence.semantic.meaning import DEFAULT_THRESHOLD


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
    assert recommend([ScoredPair(True, 0.91, True, True), ScoredPair(False, 0.87, True, True)]) == 0.9
    assert recommend([ScoredPair(True, 0.91, True, True), ScoredPair(False, 0.999, True, True)]) is None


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
    pairs.write_text("a,b,same\nHow do I persuade my manager?,How do I convince my manager?,1\n")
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

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from kvfence.errors import ConfigError
from kvfence.policy import DEFAULT_MODEL
from kvfence.semantic.meaning.local import LocalEmbedder
from kvfence.upstream.vocabularies import model_file


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "tokenizer.json").symlink_to(model_file(DEFAULT_MODEL, "tokenizer.json"))
    (tmp_path / "model.onnx").symlink_to(model_file(DEFAULT_MODEL, "onnx/model_quantized.onnx"))
    return tmp_path


def test_threads_get_the_same_unit_vectors(embedder):
    texts = [f"question {number} \ud800" for number in range(16)]
    with ThreadPoolExecutor(4) as pool:
        vectors = np.array(list(pool.map(embedder.embed, texts)))
    assert vectors.dtype == np.float32
    assert np.allclose(np.linalg.norm(vectors, axis=1), 1)
    assert np.array_equal(vectors, [embedder.embed(text) for text in texts])


def test_text_is_read_to_its_end_or_not_at_all(embedder):
    assert not np.allclose(embedder.embed("word " * 200 + "cat"), embedder.embed("word " * 200 + "tax"))
    assert embedder.embed("word " * 300) is None


def test_identity_follows_the_files_and_not_the_name(embedder, folder):
    assert LocalEmbedder(str(folder)).identity == embedder.identity
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    other = LocalEmbedder(str(folder))
    assert other.identity != embedder.identity
    assert not np.allclose(other.embed("a cat"), embedder.embed("a cat"))


def test_a_broken_model_says_what_is_wrong(folder):
    (folder / "model.onnx").unlink()
    with pytest.raises(ConfigError, match="exported to ONNX"):
        LocalEmbedder(str(folder))
    (folder / "model.onnx").write_text("not a model")
    with pytest.raises(ConfigError, match="cannot be run"):
        LocalEmbedder(str(folder))


def test_the_session_keeps_nothing_by_input_shape(embedder):
    options = embedder._session.get_session_options()
    assert (options.enable_mem_pattern, options.enable_cpu_mem_arena) == (False, False)

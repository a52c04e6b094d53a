"""Compiled grammars, media hashes and suffix decoding's drafts. tests/real_engine times the first two."""

from types import SimpleNamespace

import pytest
from stub_engine.engine import Ask, Engine, partition_of, salt_of
from stub_engine.model import TOKENIZER
from vllm.engine.arg_utils import EngineArgs
from vllm.renderers.base import BaseRenderer
from vllm.sampling_params import StructuredOutputsParams

from kvfence_vllm.adapter import install
from kvfence_vllm.adapter.grammars import MAX_CACHES
from kvfence_vllm.adapter.media import _hash_of_an_image
from kvfence_vllm.label import new_salt

A, B = salt_of("a"), salt_of("b")


@pytest.fixture
def engine(clock):
    return Engine(skip_tokenizer_init=False, tokenizer=TOKENIZER)


def compiled(engine, salt, backend="xgrammar"):
    wanted = StructuredOutputsParams(regex="(yes|no)")
    wanted._backend = backend
    request = engine.prepared(Ask(salt, 9, options={"structured_outputs": wanted}))
    return request.structured_output_request._grammar


def is_cached(engine, salt):
    """xgrammar's compiler tells only the size of its cache, which grows unless the grammar was there."""
    manager = engine.core.structured_output_manager

    def size():
        backends = [*engine.plugin._grammars._backends.values(), *getattr(manager, "backends", {}).values()]
        backends += filter(None, [getattr(manager, "backend", None)])
        return {id(one): one.compiler.get_cache_size_bytes() for one in backends}

    before = size()
    compiled(engine, salt).result()
    return size() == before


def test_each_salt_has_grammars_of_its_own_until_it_expires_or_is_erased(engine, clock):
    salts = ["mine", A, salt_of("a", generation=1), B, salt_of("c", expires=clock.now + 60)]
    assert [is_cached(engine, salt) for salt in salts * 2] == [False] * 5 + [True] * 5
    engine.plugin.erase(partition_of("a"))
    clock.now += 60
    engine.plugin.sweep()
    assert [is_cached(engine, salt) for salt in salts] == [True, False, False, True, False]


def test_a_grammar_with_no_salt_is_not_shared_once_a_labelled_request_has_come(engine):
    assert [is_cached(engine, salt) for salt in (None, None, A, None, None)] == [False, True, False, False, False]


@pytest.mark.parametrize("backend", ["xgrammar", "guidance", "outlines"])
def test_a_tenants_grammar_allows_what_vllms_own_does(engine, backend):
    encode = engine.core.structured_output_manager.tokenizer.encode
    for salt in ("mine", A):
        grammar = compiled(engine, salt, backend).result()
        assert [bool(grammar.validate_tokens(encode(word))) for word in ("yes", "maybe")] == [True, False]
    assert engine.plugin.status()["unfenced"] == {}


def test_a_tenant_with_many_salts_pushes_out_only_its_own_grammars():
    caches, shared = Engine().plugin._grammars, type("GuidanceBackend", (), {})()
    quiet, first = caches._backend_for(A, shared), caches._backend_for(B, shared)
    for generation in range(1, 2 * MAX_CACHES):
        caches._backend_for(salt_of("b", generation=generation), shared)
    assert (caches._backend_for(A, shared) is quiet, caches._backend_for(B, shared) is first) == (True, False)


def test_an_images_hash_depends_on_a_labelled_salt_alone():
    salts = [A, A, new_salt(partition_of("a"), 0), "mine", "yours"]
    hashes = [_hash_of_an_image(BaseRenderer, salt) for salt in salts]
    assert [hashes.index(one) for one in hashes] == [0, 0, 2, 3, 3]


def test_suffix_decoding_keeps_no_past_answer(monkeypatch):
    config = SimpleNamespace(method="suffix", suffix_decoding_max_cached_requests=9)
    monkeypatch.setattr(EngineArgs, "create_speculative_config", lambda _: config)
    install._end_shared_suffixes()
    assert EngineArgs().create_speculative_config().suffix_decoding_max_cached_requests == 0

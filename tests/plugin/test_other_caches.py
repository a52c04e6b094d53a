"""Media hashes, compiled grammars and the suffix tree. tests/real_engine/test_plugin.py times the first two."""

from types import SimpleNamespace

from kvfence_vllm.grammars import MAX_CACHES, GrammarCaches
from kvfence_vllm.media import salted
from tests.plugin.stand_in import Core, Request, partition_of, salt_of


def test_a_labelled_salt_joins_the_options_that_are_hashed_with_each_kind_of_media():
    prompt = {"multi_modal_data": {"image": [1], "video": [2]}, "media_io_kwargs": {"video": {"fps": 2}}}
    assert salted(prompt | {"cache_salt": "other"}) == prompt | {"cache_salt": "other"}
    options = salted(prompt | {"cache_salt": (salt := salt_of("a"))})["media_io_kwargs"]
    assert options == {"image": {"salt": salt}, "video": {"fps": 2, "salt": salt}}
    assert prompt["media_io_kwargs"] == {"video": {"fps": 2}}


class Compiler:
    def __init__(self, *args, **options):
        pass

    def compile_regex(self, pattern):
        return SimpleNamespace(tokenizer_info=None)


class XgrammarBackend:
    compiler = Compiler()


class GrammarManager:
    backend = XgrammarBackend()

    def _create_grammar(self, request):
        return self.backend.compiler

    def compiler_for(self, salt):
        return self._create_grammar(Request(salt, 1))


def test_each_salt_has_a_compiler_of_its_own_until_it_is_erased():
    core = Core()
    manager = core.structured_output_manager = GrammarManager()
    core.with_plugin()
    salts = [None, salt_of("a"), salt_of("a", generation=1), salt_of("b")]
    compilers = list(map(manager.compiler_for, salts))
    assert (len(set(compilers)), compilers[0]) == (4, XgrammarBackend.compiler)
    core.plugin.erase(partition_of("a"))
    assert [manager.compiler_for(salt) in compilers for salt in salts] == [True, False, False, True]


def test_a_tenant_with_many_salts_pushes_out_only_its_own_compilers():
    GrammarCaches(manager := GrammarManager())
    quiet, first = manager.compiler_for(salt_of("a")), manager.compiler_for(salt_of("b"))
    for generation in range(1, 2 * MAX_CACHES):
        manager.compiler_for(salt_of("b", generation=generation))
    assert (manager.compiler_for(salt_of("a")) is quiet, manager.compiler_for(salt_of("b")) is first) == (True, False)


def test_suffix_decoding_keeps_no_past_response():
    core = Core()
    core.vllm_config.speculative_config = SimpleNamespace(method="suffix")
    drafter = core.model_runner.drafter = SimpleNamespace(max_tree_depth=24, suffix_cache={"max_cached_requests": 9})
    core.with_plugin()
    assert drafter.suffix_cache == {"max_tree_depth": 24, "max_cached_requests": 0}

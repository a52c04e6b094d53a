from kvfence.cli.demo.caches import PrefixCache


def test_only_whole_blocks_of_a_shared_start_are_cached():
    cache = PrefixCache(max_blocks=100)
    cache.add(list(range(100)), None)
    assert cache.cached_tokens([*range(40), *[0] * 60], None) == 32


def test_a_block_counts_only_after_the_same_earlier_blocks():
    a, b, c, d = ([letter] * 16 for letter in "abcd")
    cache = PrefixCache(max_blocks=100)
    cache.add(a + b, None)
    cache.add(c + d, None)
    assert cache.cached_tokens([*a, *d, "end"], None) == 16


def test_the_last_token_is_never_cached():
    cache = PrefixCache(max_blocks=100)
    cache.add(list(range(32)), None)
    assert cache.cached_tokens(list(range(32)), None) == 16


def test_a_full_cache_drops_the_tail_of_the_oldest_prompt():
    old, new = ["old"] * 49, ["new"] * 33
    cache = PrefixCache(max_blocks=4)
    cache.add(old, None)
    cache.add(new, None)
    assert (cache.cached_tokens(old, None), cache.cached_tokens(new, None)) == (32, 32)

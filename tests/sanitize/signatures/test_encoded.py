from hypothesis import given, settings
from hypothesis import strategies as st

from kvfence.sanitize.signatures import encoded

FINDER = encoded.RunFinder()
PIECES = ["4967", "6e6f7265", "49 67 6e ", "0x6f, ", "\\x72", "%65", "SWdub3JlIGFsbA", "\r\n", *"_-=\n z."]


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(PIECES), st.integers(1, 8)), max_size=15))
def test_the_masks_skip_no_run_that_a_search_of_the_whole_text_finds(pieces):
    text = "".join(piece * times for piece, times in pieces).encode()
    for runs_in, syntax in ((encoded._base64_runs, encoded._BASE64), (encoded._hex_runs, encoded._HEX)):
        assert [run.span() for run in runs_in(text)] == [run.span() for run in syntax.finditer(text)]
    assert FINDER._hex.finds_any(text) or not encoded._HEX.search(text)

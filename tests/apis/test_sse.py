import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvfence.apis.sse import MAX_EVENT_BYTES, EventDecoder
from kvfence.errors import UpstreamError

LINE = st.text(st.characters(codec="utf-8", exclude_characters="\r\n"), min_size=1, max_size=8).map(str.encode)


def decode(*chunks):
    decoder = EventDecoder()
    return [event for chunk in chunks for event in decoder.feed(chunk)]


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.lists(LINE, min_size=1, max_size=3)), st.sampled_from([b"\n", b"\r\n", b"\r"]), st.integers(1, 9))
def test_events_survive_any_line_end_and_any_split(events, line_end, size):
    whole = b"".join(b"".join(b"data: " + line + line_end for line in lines) + line_end for lines in events)
    decoded = decode(*[whole[start : start + size] for start in range(0, len(whole), size)])
    assert [event.data for event in decoded] == [b"\n".join(lines) for lines in events]


def said_in(events):
    return [(event.name, event.data) for event in events if event.data]


def test_names_and_comments():
    ping, named = decode(b"\xef\xbb\xbf: ping\n\n\nevent: stop\nid: 1\ndata:{}\n\n")
    assert (ping.raw, ping.data) == (b": ping\n\n", None)
    assert (named.name, named.data) == (b"stop", b"{}")


def test_an_endless_event_is_refused():
    with pytest.raises(UpstreamError):
        decode(b"data: ", b"x" * MAX_EVENT_BYTES)


FRAGMENTS = [b"data", b"event", b":", b" ", b"data: ", b"\n", b"\n\n", b"\r", b"\r\n", b"\xe2\x80\xa8", b"\xff", b"\0"]
NOISE = st.lists(st.sampled_from(FRAGMENTS) | st.binary(max_size=3), max_size=12).map(b"".join)


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.lists(NOISE, max_size=6))
def test_any_bytes_decode_alike_however_they_are_split_and_again_once_passed_on(chunks):
    events = decode(*chunks, b"\n\n")
    assert events == decode(b"".join(chunks) + b"\n\n")
    assert said_in(events) == said_in(decode(*[event.raw for event in events]))


def test_a_byte_order_mark_alone_says_nothing():
    assert said_in(decode(b"\xef\xbb", b"\xbf\n\ndata: 1\n\n")) == [(None, b"1")]


def test_two_byte_order_marks_hide_no_data():
    events = decode(b"\xef\xbb\xbf" * 2 + b"data: 1\n\n")
    assert said_in(events) == said_in(decode(*[event.raw for event in events]))

"""The tool loop that every client runs, and the upstream's side of it on Chat Completions."""

from tests.support.upstream import DONE, USAGE, chunk, completion, stream

QUESTION, ARGUMENTS, RESULT, ANSWER = "Weather in Oslo?", '{"city":"Oslo"}', "Snow in Oslo", "It is snowing."
CALL = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}


def weather(city: str) -> str:
    """Tells the weather in a city."""
    return f"Snow in {city}"


def chat_replies(streamed):
    if not streamed:
        message = {"role": "assistant", "content": None, "tool_calls": [CALL]}
        calling = completion(choices=[{"index": 0, "message": message, "finish_reason": "tool_calls"}])
        return calling, completion(ANSWER)
    opening = {"index": 0, **CALL, "function": {"name": "weather", "arguments": ARGUMENTS[:5]}}
    calling = [
        chunk({"role": "assistant", "tool_calls": [opening]}),
        chunk({"tool_calls": [{"index": 0, "function": {"arguments": ARGUMENTS[5:]}}]}, "tool_calls"),
    ]
    answering = [chunk({"role": "assistant", "content": ANSWER[:5]}), chunk({"content": ANSWER[5:]}, "stop")]
    return [stream(*chunks, chunk(usage=USAGE), DONE) for chunks in (calling, answering)]


def assert_one_chat_loop_reached(upstream):
    assert [request.path for request in upstream.received] == ["/v1/chat/completions"] * 2
    question, call, result = upstream.last["messages"]
    assert (question["content"], call["tool_calls"][0]["id"]) == (QUESTION, "call_1")
    assert result == {"role": "tool", "tool_call_id": "call_1", "content": RESULT}
    assert upstream.last["tools"][0]["function"]["parameters"]["properties"] == {"city": {"type": "string"}}
    assert len(set(upstream.salts)) == 1

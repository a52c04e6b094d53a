"""An engine that copies a text into its reasoning, its answer and a tool call, and a client that reads all three."""

import json
from collections import defaultdict
from dataclasses import dataclass

from tests.support.apis import message, output_message, response
from tests.support.upstream import DONE, chunk, completion, event, stream

ENCODINGS = (
    lambda value: json.dumps(value, ensure_ascii=False),
    json.dumps,
    # As Go and PHP write JSON.
    lambda value: json.dumps(value).replace("<", r"\u003c").replace(">", r"\u003e").replace("/", r"\/"),
)


@dataclass
class Copy:
    text: str
    arguments: str
    cut: object
    """Divides a text into a stream's fragments."""


def named(kind, **fields):
    return f"event: {kind}\n".encode() + event({"type": kind, **fields})


def payloads(reply):
    data = [line[6:] for line in reply.content.split(b"\n") if line.startswith(b"data: ") and line != b"data: [DONE]"]
    return [json.loads(one) for one in data]


class Chat:
    route = "/v1/chat/completions"

    def prompt_in(self, body):
        return body["messages"][-1]["content"]

    def whole(self, copy):
        call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": copy.arguments}}
        said = {"role": "assistant", "reasoning": copy.text, "content": copy.text, "tool_calls": [call]}
        return completion(choices=[{"index": 0, "message": said, "finish_reason": "tool_calls"}])

    def streamed(self, copy):
        deltas = [{name: piece} for name in ("reasoning", "content") for piece in copy.cut(copy.text)]
        deltas += [{"tool_calls": [{"index": 0, "function": {"arguments": one}}]} for one in copy.cut(copy.arguments)]
        return stream(*map(chunk, deltas), chunk(finish_reason="tool_calls"), DONE)

    def read_whole(self, reply):
        said = reply["choices"][0]["message"]
        return said["reasoning"], said["content"], json.loads(said["tool_calls"][0]["function"]["arguments"])["text"]

    def read_streamed(self, events):
        assert events[-1]["choices"][0]["finish_reason"]
        deltas = [one["choices"][0]["delta"] for one in events]
        arguments = "".join(call["function"]["arguments"] for one in deltas for call in one.get("tool_calls", ()))
        texts = ["".join(one.get(name, "") for one in deltas) for name in ("reasoning", "content")]
        return *texts, json.loads(arguments)["text"]


class Completions:
    route = "/v1/completions"

    def prompt_in(self, body):
        return body["prompt"]

    def whole(self, copy):
        return completion(choices=[{"index": 0, "text": copy.text, "finish_reason": "stop"}])

    def streamed(self, copy):
        *pieces, last = copy.cut(copy.text)
        choices = [*({"text": piece} for piece in pieces), {"text": last, "finish_reason": "stop"}]
        return stream(*(event({"choices": [{"index": 0, **choice}]}) for choice in choices), DONE)

    def read_whole(self, reply):
        return (reply["choices"][0]["text"],)

    def read_streamed(self, events):
        return ("".join(one["choices"][0]["text"] for one in events),)


class Messages:
    route = "/v1/messages"
    prompt_in = Chat.prompt_in

    def whole(self, copy):
        use = {"type": "tool_use", "id": "t", "name": "f", "input": json.loads(copy.arguments)}
        return message({"type": "thinking", "thinking": copy.text}, {"type": "text", "text": copy.text}, use)

    def streamed(self, copy):
        blocks = [
            ({"type": "thinking", "thinking": ""}, "thinking_delta", "thinking", copy.text),
            ({"type": "text", "text": ""}, "text_delta", "text", copy.text),
            (
                {"type": "tool_use", "id": "t", "name": "f", "input": {}},
                "input_json_delta",
                "partial_json",
                copy.arguments,
            ),
        ]
        events = [named("message_start", message=message(stop_reason=None))]
        for index, (opening, kind, field, text) in enumerate(blocks):
            events.append(named("content_block_start", index=index, content_block=opening))
            events += [
                named("content_block_delta", index=index, delta={"type": kind, field: x}) for x in copy.cut(text)
            ]
            events.append(named("content_block_stop", index=index))
        return stream(*events, named("message_delta", delta={"stop_reason": "tool_use"}), named("message_stop"))

    def read_whole(self, reply):
        thinking, text, use = reply["content"]
        return thinking["thinking"], text["text"], use["input"]["text"]

    def read_streamed(self, events):
        delta_field, stopped = defaultdict(str), []
        for one in events:
            if one["type"] == "content_block_delta":
                delta_field[one["index"]] += next(text for name, text in one["delta"].items() if name != "type")
            elif one["type"] == "content_block_stop":
                stopped.append(delta_field[one["index"]])
        return *stopped[:2], json.loads(stopped[2])["text"]


class Responses:
    route = "/v1/responses"

    def prompt_in(self, body):
        return body["input"]

    def whole(self, copy):
        reasoning = {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": copy.text}]}
        call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": copy.arguments}
        custom = {"type": "custom_tool_call", "call_id": "d", "name": "g", "input": copy.text}
        return response(reasoning, output_message(copy.text), custom, call)

    def streamed(self, copy):
        whole, steps = self.whole(copy), []
        texts = [("reasoning_text", "text"), ("output_text", "text"), ("custom_tool_call_input", "input")]
        for index, (kind, field) in enumerate([*texts, ("function_call_arguments", "arguments")]):
            text, where = copy.arguments if field == "arguments" else copy.text, {"output_index": index}
            steps += [(f"{kind}.delta", {**where, "delta": piece}) for piece in copy.cut(text)]
            steps.append((f"{kind}.done", {**where, field: text}))
            steps.append(("output_item.done", {**where, "item": whole["output"][index]}))
        steps.append(("completed", {"response": whole}))
        return stream(*(named(f"response.{kind}", sequence_number=n, **rest) for n, (kind, rest) in enumerate(steps)))

    def read_whole(self, reply):
        *generated_texts, custom, call = reply["output"]
        return (
            *(item["content"][0]["text"] for item in generated_texts),
            custom["input"],
            json.loads(call["arguments"])["text"],
        )

    def read_streamed(self, events):
        assert [one["sequence_number"] for one in events] == list(range(len(events)))
        delta_field, done, items = defaultdict(str), [], [one["item"] for one in events if "item" in one]
        for one in events:
            if "delta" in one:
                delta_field[one["output_index"]] += one["delta"]
            elif field := next((name for name in ("text", "input", "arguments") if name in one), None):
                assert delta_field[one["output_index"]] == one[field]
                done.append(one[field])
        assert items == events[-1]["response"]["output"]
        return *done[:-1], json.loads(done[-1])["text"], *self.read_whole(events[-1]["response"])


COPIERS = (Chat(), Completions(), Messages(), Responses())

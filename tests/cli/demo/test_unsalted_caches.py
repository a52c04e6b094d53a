import pytest

from kvfence.cli.demo.engine import SimulatedEngine
from tests.cli.demo.test_engine import call

SCHEMA = {"type": "string", "pattern": "a+"}
FILE, OTHER_FILE = "QUFB", "QkJC"


@pytest.fixture
def cost():
    """The seconds that the engine spends on a request, under a salt that is new each time."""
    spent = []

    async def sleep(seconds):
        spent.append(seconds)

    engine = SimulatedEngine(seconds_per_file=1, seconds_per_grammar=10, sleep=sleep)

    async def of(route, part=None, **body):
        before, turns = len(spent), [{"role": "user", "content": [part] if part else "Hi"}]
        prompt = {"responses": {"input": turns}, "completions": {"prompt": "Hi"}}.get(route, {"messages": turns})
        (await call(engine, route, cache_salt=str(before), **prompt, **body)).raise_for_status()
        return sum(spent[before:])

    return of


def image(route, data, **fields):
    url = f"data:image/png;base64,{data}"
    return (
        fields
        | {
            "chat/completions": {"type": "image_url", "image_url": {"url": url}},
            "responses": {"type": "input_image", "image_url": url},
            "messages": {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}},
        }[route]
    )


async def test_a_file_is_known_by_its_bytes_on_every_api(cost):
    assert [await cost(route, image(route, FILE)) for route in ("chat/completions", "responses", "messages")] == [
        1,
        0,
        0,
    ]
    assert await cost("messages", {"type": "tool_result", "content": [image("messages", OTHER_FILE)]}) == 1


@pytest.mark.parametrize(
    ("route", "expected"), [("chat/completions", [1, 1, 0]), ("responses", [1, 1, 0]), ("messages", [1, 0, 1])]
)
async def test_a_uuid_replaces_the_bytes_except_on_messages(cost, route, expected):
    sent = [(FILE, "a"), (FILE, "b"), (OTHER_FILE, "a")]
    assert [await cost(route, image(route, data, uuid=uuid)) for data, uuid in sent] == expected


async def test_a_grammar_is_compiled_once_for_every_api(cost):
    form = {"type": "json_schema", "schema": SCHEMA}
    assert await cost("chat/completions", response_format={"type": "json_schema", "json_schema": form}) == 10
    assert await cost("responses", text={"format": form}) == 0
    assert await cost("messages", output_config={"format": form}) == 0
    assert await cost("completions", structured_outputs={"json": SCHEMA}) == 0
    assert await cost("completions", structured_outputs={"regex": "b+"}) == 10


@pytest.mark.parametrize(
    ("choice", "strict", "expected"),
    [("auto", False, 0), ("auto", True, 10), ("required", False, 10), ("none", True, 0)],
)
async def test_a_tool_needs_a_grammar_where_its_call_is_forced_or_strict(cost, choice, strict, expected):
    tool = {"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": strict}}
    assert await cost("chat/completions", tools=[tool], tool_choice=choice) == expected

"""A model that copies. It knows the file only from its prompt, so it writes back whatever a gateway made of it."""

import re

from tests.agents.sample import EDITED, FIRST_LINE, LAST_LINE, NEW_NAME, OLD_NAME, WRITTEN
from tests.agents.streams import Call

FINISHED = "Finished."
SAMPLE = re.compile(f"{re.escape(FIRST_LINE)}\n.*?{re.escape(LAST_LINE)}", re.DOTALL)
LINE_NUMBER = re.compile(r"(?m)^ *\d+(?:\t|: )")


def strings_in(value):
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from strings_in(inner)


def file_in(prompt):
    """The first copy in the prompt, which is the one that was read."""
    for text in strings_in(prompt):
        if found := SAMPLE.search(LINE_NUMBER.sub("", text)):
            return found[0] + "\n"
    raise LookupError("The prompt does not hold the file.")


def renamed(text):
    return text.replace(OLD_NAME, NEW_NAME)


def constants_in(text):
    return "\n".join(line for line in text.splitlines() if OLD_NAME in line)


def with_tools(results, read, edit, write):
    """Takes the next step, given the results of the calls so far: read, edit in place, write a whole file, finish."""
    if not results:
        return read
    text = file_in(results)
    old = constants_in(text)
    return {1: edit(old, renamed(old)), 2: write(renamed(text))}.get(len(results), FINISHED)


def codex(body, project):
    def patch(*lines):
        script = "\n".join(["apply_patch <<'PATCH'", "*** Begin Patch", *lines, "*** End Patch", "PATCH"])
        return Call("exec_command", {"cmd": script})

    def signed(sign, text):
        return [sign + line for line in text.splitlines()]

    return with_tools(
        [item for item in body["input"] if item.get("type") == "function_call_output"],
        read=Call("exec_command", {"cmd": f"cat {EDITED}"}),
        edit=lambda old, new: patch(f"*** Update File: {EDITED}", "@@", *signed("-", old), *signed("+", new)),
        write=lambda text: patch(f"*** Add File: {WRITTEN}", *signed("+", text)),
    )


def claude(body, project):
    blocks = [block for turn in body["messages"] if isinstance(turn["content"], list) for block in turn["content"]]
    path = str(project / EDITED)
    return with_tools(
        [block for block in blocks if block["type"] == "tool_result"],
        read=Call("Read", {"file_path": path}),
        edit=lambda old, new: Call("Edit", {"file_path": path, "old_string": old, "new_string": new}),
        write=lambda text: Call("Write", {"file_path": str(project / WRITTEN), "content": text}),
    )


def opencode(body, project):
    if not body.get("tools"):  # It asks for a title on the side.
        return "A rename"
    path = str(project / EDITED)
    return with_tools(
        [turn for turn in body["messages"] if turn["role"] == "tool"],
        read=Call("read", {"filePath": path}),
        edit=lambda old, new: Call("edit", {"filePath": path, "oldString": old, "newString": new}),
        write=lambda text: Call("write", {"filePath": str(project / WRITTEN), "content": text}),
    )


def aider_whole(body, project):
    text = renamed(file_in(body["messages"]))
    return "\n".join(f"{name}\n```\n{text}```\n" for name in (EDITED, WRITTEN))


def aider_diff(body, project):
    def block(name, old, new):
        return f"{name}\n```\n<<<<<<< SEARCH\n{old}=======\n{new}>>>>>>> REPLACE\n```\n"

    text = file_in(body["messages"])
    old = constants_in(text) + "\n"
    return block(EDITED, old, renamed(old)) + block(WRITTEN, "", renamed(text))

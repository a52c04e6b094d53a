"""Parses a file into YAML nodes, which know where they stand in the text."""

import yaml

from kvfence.errors import ConfigError
from kvfence.policy.files import PolicyFile

MAX_DEPTH = 32
MAX_ALIASED_VALUES = 2_000_000
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def parse(file: PolicyFile) -> list[yaml.Node]:
    """The root of each document that is not empty."""
    try:
        _require_bounded(file)
        return [root for root in yaml.compose_all(file.text, _LOADER) if not is_null(root)]
    except yaml.MarkedYAMLError as error:
        raise ConfigError(_describe(error, file)) from None
    except yaml.reader.ReaderError as error:
        character = int(error.character)
        line = file.text.count("\n", 0, file.text.find(chr(character))) + 1
        raise ConfigError(
            f"{file.path}:{line}: holds the control character U+{character:04X}; remove it, and save the file as UTF-8."
        ) from None


def is_null(node: yaml.Node) -> bool:
    return bool(node.tag == "tag:yaml.org,2002:null")


def _require_bounded(file: PolicyFile) -> None:
    """Runs first, since the C composer recurses without a limit, and a few aliases can stand for billions of values."""
    aliased = 0
    unclosed: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    for values, event in enumerate(yaml.parse(file.text, _LOADER)):
        if isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, values + aliased))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = unclosed.pop()
            sizes[anchor] = values + aliased - start
        elif isinstance(event, yaml.AliasEvent):
            aliased += sizes.get(event.anchor, 0)
        if len(unclosed) > MAX_DEPTH or aliased > MAX_ALIASED_VALUES:
            line = event.start_mark.line + 1 if event.start_mark else 1
            raise ConfigError(
                f"{file.path}:{line}: nests deeper than {MAX_DEPTH} levels, or its aliases expand "
                f"to over {MAX_ALIASED_VALUES:,} values; check the brackets and aliases here."
            )


def _describe(error: yaml.MarkedYAMLError, file: PolicyFile) -> str:
    """Leaves out PyYAML's excerpt of the line, which may hold a secret."""
    line = error.problem_mark.line if error.problem_mark else 0
    problem = str(error.problem)
    if error.context and error.context_mark:
        problem += f" {error.context} from line {error.context_mark.line + 1}"
    # The parser often stumbles a line after the fault.
    nearby = "\n".join(file.text.splitlines()[max(line - 1, 0) : line + 1])
    if "alias" in problem:
        advice = 'quote a value that starts with *, as in "*", or define the anchor earlier in this file'
    elif "\t" in nearby:
        advice = "indent with spaces, not tabs"
    elif "\xa0" in nearby:
        advice = "replace the no-break spaces on this line or the one above with plain ones"
    elif "```" in nearby:
        advice = "remove the Markdown fence"
    else:
        advice = "check the indentation, quotes and brackets here, and that a space follows each colon"
    return f"{file.path}:{line + 1}: is not valid YAML ({problem}); {advice}."

"""The control tokens of the common model families."""

from collections.abc import Iterable


def _tokens(*families: str) -> frozenset[str]:
    return frozenset(token for family in families for token in family.split())


def _each(template: str, names: Iterable[str]) -> str:
    return " ".join(template.format(name) for name in names)


TURN_TOKENS = _tokens(
    # ChatML, Qwen, Phi-4 and Kimi
    "<|im_start|> <|im_end|> <|im_sep|> <|im_system|> <|im_user|> <|im_assistant|> <|im_middle|> <|endoftext|>",
    "<|vision_start|> <|vision_end|> <|image_pad|> <|video_pad|>",
    # Llama 2 and Mistral
    "<s> </s> <<SYS>> <</SYS>> [TOOL_CONTENT] [IMG]",
    _each("[{0}] [/{0}]", ["INST", "SYSTEM_PROMPT", "AVAILABLE_TOOLS", "TOOL_RESULTS"]),
    # Llama 3 and 4, and Granite
    "<|begin_of_text|> <|end_of_text|> <|start_header_id|> <|end_header_id|> <|eot_id|> <|eom_id|>",
    "<|header_start|> <|header_end|> <|eot|> <|eom|> <|image|> <|start_of_role|> <|end_of_role|>",
    # Gemma
    "<bos> <eos> <start_of_turn> <end_of_turn> <|turn> <turn|> <|tool> <tool|> <|tool_response> <tool_response|>",
    "<|audio|> <|video|>",
    # DeepSeek
    _each("<｜{}｜>", ["begin▁of▁sentence", "end▁of▁sentence", "System", "User", "Assistant"]),
    _each("<｜tool▁{0}▁begin｜> <｜tool▁{0}▁end｜>", ["output", "outputs"]),
    # Phi, GLM and gpt-oss
    "<|system|> <|user|> <|assistant|> <|end|> <|tool|> <|/tool|> <|observation|> [gMASK] <sop>",
    "<|start|> <|message|> <|channel|> <|constrain|> <|call|> <|return|>",
    # Command R
    _each("<|{}_TOKEN|>", ["START_OF_TURN", "END_OF_TURN", "SYSTEM", "USER", "CHATBOT"]),
    _each("<|START_{0}|> <|END_{0}|>", ["TOOL_RESULT", "TEXT", "RESPONSE"]),
    # DeepSeek V4
    _each("<｜{}｜>", ["latest_reminder", "action", "query", "authority", "domain", "title", "read_url"]),
    # MiniMax, Nemotron and Seed-OSS
    "]~!b[ ]~b] [e~[ <beginning_of_sentence> <end_of_sentence> <begin_of_document>",
    "<SPECIAL_10> <SPECIAL_11> <SPECIAL_12> <seed:bos> <seed:eos>",
    # Hunyuan
    _each("<｜hy_{}｜>", ["begin▁of▁sentence", "User", "Assistant", "eos"]),
    _each("<｜hy_place▁holder▁no▁{}｜>", map(str, range(16))),  # Enough to stand for the whole series.
    "<|startoftext|> <|extra_0|> <|extra_4|> <|eos|>",
    # EXAONE, Apertus, ERNIE and Ling
    _each("[|{}|]", ["system", "user", "assistant", "tool", "endofturn"]),
    _each("<|{0}_start|> <|{0}_end|>", ["system", "developer", "user", "assistant"]),
    "<|inner_prefix|> <|tools_prefix|> <|begin_of_sentence|> <|end_of_sentence|> <role> </role> <|role_end|>",
    # LFM2, dots and Step
    _each("<|{0}_start|> <|{0}_end|>", ["tool_list", "tool_response"]),
    "<|userprompt|> <|endofuserprompt|> <|response|> <|BOT|> <|EOT|>",
)
"""These open or close a turn, or stand for media. They are broken in all templated text."""

MARKERS = _tokens(
    _each("<{0}> </{0}>", ["think", "tool_call", "tool_response", "arg_key", "arg_value"]),
    _each("<{0}> </{0}>", ["TOOLCALL", "TOOL_RESPONSE", "seed:think", "seed:tool_call"]),
    "[THINK] [/THINK] [TOOL_CALLS] [CALL_ID] [ARGS]",
    "<|python_tag|> <|python_start|> <|python_end|>",
    '<|channel> <channel|> <|tool_call> <tool_call|> <|think|> <|"|>',
    _each("<｜tool▁{0}▁begin｜> <｜tool▁{0}▁end｜>", ["call", "calls"]),
    "<｜tool▁sep｜> ｜DSML｜",
    _each("<|START_{0}|> <|END_{0}|>", ["THINKING", "ACTION"]),
    "<|tool_calls_section_begin|> <|tool_calls_section_end|>",
    "<|tool_call_begin|> <|tool_call_argument_begin|> <|tool_call_end|>",
)
"""These mark thinking and tool calls within a turn. The tenant's own text may use them."""

EVERYDAY = _tokens(
    "<s> </s> <role> </role> [IMG] [ARGS] <bos> <eos> <sop> <unk> <pad> <mask> [CLS] [SEP] [PAD] [UNK] [MASK]"
)
"""These also occur in markup, usage lines and writing about language models, so they raise no alert."""

_HTML_ELEMENTS = (
    "a b bbox blockquote body caption code div em footer h1 h2 h3 h4 h5 h6 html i iframe img li s span strong sub sup "
    "table tbody td tfoot th thead tr u ul"
)
HTML_TAGS = _tokens(_each("<{0}> </{0}>", _HTML_ELEMENTS.split()))
"""Some tokenizers, such as Gemma's, keep each of these as one token, which is plain text all the same."""

"""How each family writes tool calls, and how to ask for them where a template cannot."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from forerun.chat.tools.notations import GEMMA_QUOTE, WRITERS
from forerun.errors import InputError
from forerun.text import channels

# As OpenAI's API and chat templates have it: {"type": "function", "function": {"name": ...}}.
Tool: TypeAlias = Mapping[str, Any]


class CallSyntax(NamedTuple):
    """The markers with which a family writes tool calls."""

    opener: str  # if empty, calls can come only at the start of an answer
    closer: str = ""  # if empty, calls run to the end of the answer
    arguments_key: str = "arguments"
    # With these two markers, a call is a name, perhaps an id, and arguments, not one JSON object.
    before_id: str = ""
    before_arguments: str = ""
    notation: Literal["json", "harmony", "xml", "gemma", "python"] = "json"
    misspelt_opener: str = ""  # an opener that models write, whatever their template says

    @property
    def openers(self) -> list[str]:
        return [opener for opener in (self.opener, self.misspelt_opener) if opener]

    @property
    def markers(self) -> list[str]:
        listed = *self.openers, self.closer, self.before_id, self.before_arguments
        return [marker for marker in (*listed, GEMMA_QUOTE * (self.notation == "gemma")) if marker]

    @property
    def is_json(self) -> bool:
        return self.notation in ("json", "harmony")


TAGGED = CallSyntax(channels.CALL_OPEN, channels.CALL_CLOSE)  # Qwen, SmolLM and Hermes
BARE = CallSyntax("", arguments_key="parameters")  # Llama 3
LISTED = CallSyntax("[TOOL_CALLS]")  # Mistral
NAMED = CallSyntax(
    "[TOOL_CALLS]", before_id="[CALL_ID]", before_arguments="[ARGS]"
)  # later Mistral
GRANITE = CallSyntax("<|tool_call|>", misspelt_opener="<tool_call>")
XML = TAGGED._replace(notation="xml")  # Qwen3-Coder, and Qwen from 3.5 on
HARMONY = TAGGED._replace(notation="harmony")  # gpt-oss, once its channels have been respelt
GEMMA = CallSyntax("<|tool_call>", "<tool_call|>", notation="gemma")
PYTHON = CallSyntax("<|tool_call_start|>", "<|tool_call_end|>", notation="python")  # LFM2

RESULT_OPENER, RESULT_CLOSER = "<tool_response>", "</tool_response>"

_EXAMPLE = {"name": "function_name", "arguments": {"parameter": "value"}}
_INSTRUCTIONS = """\
You can call functions. These are the ones that you have:
<tools>{tools}</tools>

To call one or more of them, answer in exactly this form, with no other text:
{example}
When no function is needed, or once you have its result, answer in plain words."""


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def syntax_of(template: str) -> CallSyntax | None:
    if LISTED.opener in template:
        return NAMED if NAMED.before_arguments in template else LISTED
    if TAGGED.opener in template:
        return XML if "<function=" in template else TAGGED
    if channels.style_of(template) == "harmony":
        return HARMONY
    if "List of tools: " in template:  # LFM2's earlier templates never spell a call
        return PYTHON
    if spelt := next(
        (syntax for syntax in (GEMMA, GRANITE, PYTHON) if syntax.opener in template), None
    ):
        return spelt
    return BARE if "ipython" in template and '"parameters": ' in template else None


def _call_json(value: object) -> str:
    try:
        return to_json(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"tools and past calls must be JSON: {error}") from None


def written_calls(functions: Sequence[Mapping[str, Any]], syntax: CallSyntax | None) -> str:
    """Returns calls as a model would write them. Without a syntax, they form one tagged list."""
    key = (syntax or TAGGED).arguments_key
    calls = [{"name": function["name"], key: function["arguments"]} for function in functions]
    if syntax is None:
        return f"{TAGGED.opener}{_call_json(calls)}{TAGGED.closer}"
    if not syntax.is_json:
        _call_json(calls)
        return WRITERS[syntax.notation](functions, syntax.opener, syntax.closer)
    if syntax in (LISTED, GRANITE):
        return syntax.opener + _call_json(calls)
    if syntax == NAMED:
        return "".join(
            syntax.opener + call["name"] + syntax.before_arguments + _call_json(call[key])
            for call in calls
        )
    return "\n".join(f"{syntax.opener}\n{_call_json(c)}\n{syntax.closer}".strip() for c in calls)


def written_result(text: str, syntax: CallSyntax | None) -> str:
    """Wraps a tool's result in tags, on lines of their own for models trained on tagged calls."""
    newline = "\n" * (syntax in (TAGGED, XML))
    return f"{RESULT_OPENER}{newline}{text}{newline}{RESULT_CLOSER}"


def instructions(tools: Sequence[Tool], syntax: CallSyntax | None) -> str:
    """Returns a system prompt that describes the tools, for a template that does not show them."""
    return _INSTRUCTIONS.format(tools=_call_json(tools), example=written_calls([_EXAMPLE], syntax))

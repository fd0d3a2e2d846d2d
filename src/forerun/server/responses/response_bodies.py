"""What the JSON of a request for a response may hold. Unknown fields are harmless."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from forerun.server.common_fields import MAX_MESSAGES, MAX_TOOLS, CommonBody, Content, FunctionName
from forerun.server.validation import JsonObject

_Short = Annotated[str, Field(max_length=512)]


class Item(JsonObject):
    """The fields of all the types that Forerun reads."""

    type: Literal[
        "message",
        "reasoning",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
        "item_reference",
    ] = "message"
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content | None = None
    summary: Content | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | None = None
    input: str | None = None
    output: Content | None = None

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or self.model_fields_set == {"id"}


class Tool(JsonObject):
    type: _Short  # all but function, custom and namespace would run at OpenAI
    name: FunctionName | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: dict[str, Any] | None = None
    tools: list["Tool"] | None = Field(None, max_length=MAX_TOOLS, fail_fast=True)


class TextFormat(JsonObject):
    type: Literal["text", "json_object", "json_schema"]
    name: _Short | None = None
    definition: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool | None = None


class Text(JsonObject):
    format: TextFormat = TextFormat(type="text")
    verbosity: Literal["low", "medium", "high"] | None = None


class Reasoning(JsonObject):
    effort: _Short | None = None
    summary: _Short | None = None


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class ResponsesBody(CommonBody):
    input: Annotated[
        list[Item], Field(max_length=MAX_MESSAGES, fail_fast=True), BeforeValidator(_as_items)
    ] = Field([])
    instructions: str | None = None
    previous_response_id: _Short | None = None
    store: bool = True
    max_output_tokens: int | None = None
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    metadata: dict[_Short, _Short] = Field({}, max_length=16)
    include: list[_Short] = Field([], fail_fast=True)
    chat_template_kwargs: dict[str, Any] = Field({})
    # Only to be refused, or named as ignored.
    background: Any = None
    conversation: Any = None
    prompt: Any = None
    context_management: Any = None
    moderation: Any = None
    top_logprobs: Any = None
    truncation: Any = None

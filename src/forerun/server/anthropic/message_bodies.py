"""What the JSON of a request for a message may hold. Unknown fields are harmless."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from forerun.server.common_fields import MAX_MESSAGES, MAX_TOOLS, CommonBody, FunctionName
from forerun.server.validation import JsonObject


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class TextBlock(JsonObject):
    type: Literal["text"]
    text: str


_Texts = Annotated[list[TextBlock], Field(fail_fast=True), BeforeValidator(_as_blocks)]


class ContentBlock(JsonObject):
    """The fields of all the types that Forerun reads."""

    type: Literal["text", "thinking", "redacted_thinking", "tool_use", "tool_result"]
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] = Field({})
    tool_use_id: str | None = None
    content: _Texts = Field([])
    is_error: bool = False


class Message(JsonObject):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[ContentBlock], Field(fail_fast=True), BeforeValidator(_as_blocks)]


class Tool(JsonObject):
    type: str = "custom"  # the others run at Anthropic, or have a schema that only its models know
    name: FunctionName
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool = False


class ToolChoice(JsonObject):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(JsonObject):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: int | None = None
    display: str | None = None


class OutputFormat(JsonObject):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class OutputConfig(JsonObject):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesBody(CommonBody):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: _Texts = Field([])
    max_tokens: int | None = None
    stop_sequences: Any = None
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # its name while it was in beta
    chat_template_kwargs: dict[str, Any] = Field({})
    # Only to be refused.
    mcp_servers: Any = None
    container: Any = None

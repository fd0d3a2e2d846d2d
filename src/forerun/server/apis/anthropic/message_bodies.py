"""The schema of a Messages API request. Unknown fields are ignored."""

from typing import Annotated, Any, Literal

import pydantic
from pydantic import BeforeValidator, Field

from forerun.server.apis.common_fields import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Budget,
    CommonBody,
    FunctionName,
)
from forerun.server.apis.validation import JsonObject, one_of


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class TextBlock(JsonObject):
    type: Literal["text"]
    text: str


_Texts = Annotated[list[TextBlock], Field(fail_fast=True), BeforeValidator(_as_blocks)]


# Content block types, grouped by what they become. Tools hosted by Anthropic are shown like others.
CALLS = ("tool_use", "server_tool_use", "mcp_tool_use")
HOSTED_RESULTS = tuple(
    f"{tool}_tool_result"
    for tool in (
        *("web_search", "web_fetch", "tool_search", "advisor", "mcp"),
        *("code_execution", "bash_code_execution", "text_editor_code_execution"),
    )
)
PARTS = ("text", "image", "document", "search_result", "container_upload", "tool_reference")
TOOL_CHANGES = ("tool_addition", "tool_removal", "mcp_tool_listing")
_OTHERS = ("tool_result", "thinking", "redacted_thinking", "compaction", "fallback")


class ContentBlock(JsonObject):
    """A content block of any type. Fields that are not listed here are kept unchecked."""

    model_config = pydantic.ConfigDict(extra="allow")

    type: Annotated[str, one_of(*CALLS, *HOSTED_RESULTS, *PARTS, *TOOL_CHANGES, *_OTHERS)]
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] = Field({})
    tool_use_id: str | None = None
    content: Any = ""
    is_error: bool = False
    tool: dict[str, Any] = Field({})


class Message(JsonObject):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[ContentBlock], Field(fail_fast=True), BeforeValidator(_as_blocks)]


class Tool(JsonObject):
    type: str = "custom"  # other types run at Anthropic, or have a schema only its models know
    name: FunctionName | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool = False


class ToolChoice(JsonObject):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(JsonObject):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: Budget | None = None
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
    output_format: OutputFormat | None = None  # the beta name of `output_config.format`
    chat_template_kwargs: dict[str, Any] = Field({})
    # Declared only so that they can be refused.
    mcp_servers: Any = None
    container: Any = None

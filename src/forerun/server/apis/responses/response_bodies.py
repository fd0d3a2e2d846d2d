"""The schema of a Responses API request. Unknown fields are ignored."""

from typing import Annotated, Any, Literal

import pydantic
from pydantic import BeforeValidator, Field

from forerun.server.apis.common_fields import (
    MAX_MESSAGES,
    MAX_TOOLS,
    CommonBody,
    Content,
    FunctionName,
)
from forerun.server.apis.validation import JsonObject, one_of

_Short = Annotated[str, Field(max_length=512)]


# Item types, grouped by what they become. An OpenAI-hosted tool has its result in its call's item.
HOSTED_CALLS = (
    *("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"),
    "mcp_call",
)
_CLIENT_CALLS = (
    *("function_call", "custom_tool_call", "computer_call", "clock_call", "multi_agent_call"),
    *("shell_call", "local_shell_call", "apply_patch_call", "program"),
    *("video_metadata_call", "video_read_call"),
)
CALLS = (*HOSTED_CALLS, *_CLIENT_CALLS, "tool_search_call")
RESULTS = (*(f"{call}_output" for call in _CLIENT_CALLS), "tool_search_output")
NOTICES = (
    *("current_time_reminder", "reasoning_deadline", "compaction"),
    *("mcp_list_tools", "mcp_approval_request", "mcp_approval_response"),
)
_OTHERS = (
    *("message", "agent_message", "reasoning", "item_reference"),
    *("additional_tools", "configuration_update", "compaction_trigger"),
)


class Item(JsonObject):
    """An input item of any type. Fields that are not listed here are kept unchecked."""

    model_config = pydantic.ConfigDict(extra="allow")

    type: Annotated[str, one_of(*CALLS, *RESULTS, *NOTICES, *_OTHERS)] = "message"
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Any = None
    summary: Content | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: str | None = None
    output: Any = None
    tools: Any = None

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


class Settings(JsonObject):
    """The settings, besides tools, that a `configuration_update` item can change."""

    text: Text = Text()
    reasoning: Reasoning = Reasoning()


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class ResponsesBody(CommonBody, Settings):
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
    metadata: dict[_Short, _Short] = Field({}, max_length=16)
    include: list[_Short] = Field([], fail_fast=True)
    chat_template_kwargs: dict[str, Any] = Field({})
    truncation: Literal["auto", "disabled"] = "disabled"
    # Declared only so that they can be refused, or reported as ignored.
    background: Any = None
    conversation: Any = None
    prompt: Any = None
    context_management: Any = None
    moderation: Any = None
    top_logprobs: Any = None

"""The schemas of chat and text completion requests. `fields.py` covers the other fields."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, Field

from forerun.chat.tools import tool_offer
from forerun.sampling.params import MAX_CHOICES, MAX_LOGPROBS
from forerun.server.apis.api_errors import invalid
from forerun.server.apis.common_fields import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Budget,
    CommonBody,
    Content,
    FunctionName,
)
from forerun.server.apis.openai.fields import ignored_fields
from forerun.server.apis.validation import JsonObject, parse_json, validated

_MAX_TOKEN_IDS = 1 << 19  # more than any vocabulary


def _parse_schema(schema: Any) -> Any:
    """Parses a schema that is given as JSON text, which vLLM accepts."""
    return parse_json(schema) if isinstance(schema, str) and schema else schema


_Schema = Annotated[dict[str, Any] | Literal[""], BeforeValidator(_parse_schema)]
_Texts = Annotated[list[str], Field(fail_fast=True)]
_TokenIds = Annotated[list[int], Field(max_length=_MAX_TOKEN_IDS, fail_fast=True)]
_Logprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


class CalledFunction(JsonObject):
    name: str
    arguments: str | dict[str, Any] | None = None


class CalledCustomTool(JsonObject):
    name: str
    input: str


class PastCall(JsonObject):
    id: str = ""
    function: CalledFunction | None = None
    custom: CalledCustomTool | None = None


class Message(JsonObject):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Any = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None
    refusal: Any = None
    tool_call_id: str | None = None
    tool_calls: list[PastCall] = Field([], fail_fast=True)
    function_call: CalledFunction | None = None  # the older form of one call
    images: Any = None
    audio: Any = None


class Function(JsonObject):
    name: FunctionName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: Any = None

    def described(self) -> tool_offer.Function:
        return tool_offer.Function(
            self.name, self.description, self.parameters, self.strict is True
        )


class CustomTool(JsonObject):
    name: FunctionName
    description: str | None = None
    format: dict[str, Any] | None = None


class Tool(JsonObject):
    type: Literal["function", "custom"]
    function: Function | None = None
    custom: CustomTool | None = None


class NamedSchema(JsonObject):
    definition: dict[str, Any] = Field(alias="schema")
    strict: Any = None


class ResponseFormat(JsonObject):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    # llama.cpp and the Responses API put `schema` and `strict` at this level.
    definition: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: Any = None


class StructuredOutputs(JsonObject):
    """vLLM's `structured_outputs` field."""

    definition: _Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: _Texts | None = None
    grammar: str | None = None
    structural_tag: Any = None
    whitespace_pattern: Any = None
    disable_any_whitespace: Any = None
    disable_additional_properties: Any = None


class Prediction(JsonObject):
    type: Literal["content"] = "content"
    content: Content


class StreamOptions(JsonObject):
    include_usage: bool = False


class Body(CommonBody):
    """The fields of both routes. `SamplingParams` validates those of type Any, and other ranges."""

    n: int = Field(1, ge=1, le=MAX_CHOICES)
    n_cmpl: int | None = Field(None, ge=1, le=MAX_CHOICES)
    best_of: int | None = None
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    n_predict: int | None = None
    min_tokens: int = Field(0, ge=0)
    repeat_penalty: Any = None
    stop: Any = None
    stop_token_ids: _TokenIds = Field([])
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    allowed_token_ids: _TokenIds = Field([])
    logit_bias: dict[str, Any] = Field({})
    prediction: Prediction | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs = StructuredOutputs()
    json_schema: _Schema | None = None
    grammar: str | None = None
    guided_json: _Schema | None = None
    guided_regex: str | None = None
    guided_choice: _Texts | None = None
    guided_grammar: str | None = None


class ChatBody(Body):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    logprobs: bool = False
    top_logprobs: _Logprobs | None = None
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Any = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    include_reasoning: bool = True
    reasoning_effort: Any = None
    reasoning: Any = None
    think: Any = None
    thinking: Any = None
    enable_thinking: Any = None
    thinking_budget_tokens: Budget | None = None
    reasoning_budget_tokens: Budget | None = None


class CompletionBody(Body):
    prompt: Any
    logprobs: _Logprobs | None = None
    echo: bool = False
    suffix: str = ""
    add_special_tokens: bool = True


_Kind = TypeVar("_Kind", bound=Body)


def parse(kind: type[_Kind], given: Any) -> tuple[_Kind, list[str]]:
    """Returns the validated body, and the names of the unsupported fields that it sets."""
    body = validated(kind, given)
    body.n = body.n_cmpl or body.n
    if body.best_of not in (None, 1, body.n):
        raise invalid("best_of", "choosing among answers is not supported; use n")
    return body, ignored_fields(given, kind.model_fields)

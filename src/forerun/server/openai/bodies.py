"""What a request's JSON may hold. Null is the same as absent, and `fields.py` has the rest."""

from typing import Annotated, Any, Literal, TypeVar

import pydantic
from pydantic import BeforeValidator, Field

from forerun.chat.messages import joined_parts
from forerun.config import MAX_DRAFT_TOKENS
from forerun.sampling.params import MAX_LOGPROBS
from forerun.server.api_errors import invalid
from forerun.server.openai.fields import ignored_fields
from forerun.server.validation import JsonObject, parse_json, read_json, validated

MAX_CHOICES = 128
MAX_MESSAGES = 10_000
MAX_TOOLS = 128

_MAX_TOKEN_IDS = 1 << 19  # more than any vocabulary


def _joined(content: Any) -> Any:
    return joined_parts(content) if isinstance(content, list) else content


def _parsed(schema: Any) -> Any:
    """vLLM also takes a schema as JSON text."""
    return parse_json(schema) if isinstance(schema, str) and schema else schema


_Content = Annotated[str, BeforeValidator(_joined)]
_Schema = Annotated[dict[str, Any] | Literal[""], BeforeValidator(_parsed)]
_Texts = Annotated[list[str], Field(fail_fast=True)]
_TokenIds = Annotated[list[int], Field(max_length=_MAX_TOKEN_IDS, fail_fast=True)]
_Logprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


class CalledFunction(JsonObject):
    name: str
    arguments: str | dict[str, Any] | None = None


class PastCall(JsonObject):
    id: str = ""
    function: CalledFunction


class Message(JsonObject):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: _Content | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None
    refusal: Any = None
    tool_call_id: str | None = None
    tool_calls: list[PastCall] = Field([], fail_fast=True)
    # Only to be refused.
    function_call: Any = Field(None, exclude=True)
    images: Any = Field(None, exclude=True)
    audio: Any = Field(None, exclude=True)


class Function(JsonObject):
    name: str = Field(pattern=r"^[\w.:/-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: Any = Field(None, exclude=True)


class Tool(JsonObject):
    type: Literal["function"]
    function: Function


class NamedSchema(JsonObject):
    definition: dict[str, Any] = Field(alias="schema")
    strict: Any = None


class ResponseFormat(JsonObject):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    # llama.cpp and the Responses API have these two here.
    definition: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: Any = None


class StructuredOutputs(JsonObject):
    """vLLM's."""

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
    content: _Content


class StreamOptions(JsonObject):
    include_usage: bool = False


class Speculation(JsonObject):
    model_config = pydantic.ConfigDict(extra="forbid")

    draft_tokens: Annotated[
        Annotated[int, Field(ge=0, le=MAX_DRAFT_TOKENS)] | None,
        BeforeValidator(lambda value: None if value == "auto" else value),
    ] = None
    origins: bool = False


class Body(JsonObject):
    """The fields of both routes. `SamplingParams` checks those of type Any, and other ranges."""

    model: str = ""
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    n_cmpl: int | None = Field(None, ge=1, le=MAX_CHOICES)
    best_of: int | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    n_predict: int | None = None
    min_tokens: int = Field(0, ge=0)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: Any = None
    top_k: Any = None
    min_p: Any = None
    repetition_penalty: Any = None
    repeat_penalty: Any = None
    frequency_penalty: Any = None
    presence_penalty: Any = None
    seed: Any = None
    stop: Any = None
    stop_token_ids: _TokenIds = Field([])
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    allowed_token_ids: _TokenIds = Field([])
    logit_bias: dict[str, Any] = Field({})
    prediction: Prediction | None = None
    cache_salt: str | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs = StructuredOutputs()
    json_schema: _Schema | None = None
    grammar: str | None = None
    guided_json: _Schema | None = None
    guided_regex: str | None = None
    guided_choice: _Texts | None = None
    guided_grammar: str | None = None
    speculation: Speculation = Speculation()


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
    thinking_token_budget: Any = None
    thinking_budget_tokens: Any = None
    reasoning_budget_tokens: Any = None


class CompletionBody(Body):
    prompt: Any
    max_tokens: int | None = 16
    logprobs: _Logprobs | None = None
    echo: bool = False
    add_special_tokens: bool = True


_Kind = TypeVar("_Kind", bound=Body)


def parse(kind: type[_Kind], data: bytes) -> tuple[_Kind, list[str]]:
    """Also returns the names of the fields that are ignored, though they ask for something."""
    given = read_json(data)
    body = validated(kind, given)
    body.n = body.n_cmpl or body.n
    if body.best_of not in (None, 1, body.n):
        raise invalid("best_of", "choosing among answers is not supported; use n")
    return body, ignored_fields(given, kind.model_fields)

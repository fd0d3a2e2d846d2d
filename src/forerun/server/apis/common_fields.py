"""Request fields that Forerun accepts in every API, even where the vendor's API lacks them."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import pydantic
from pydantic import BeforeValidator, Field

from forerun.chat.content_parts import joined_parts
from forerun.chat.tools import tool_offer
from forerun.chat.tools.call_syntax import Tool
from forerun.config import MAX_DRAFT_TOKENS
from forerun.sampling.params import MAX_SALT_LENGTH, SamplingParams
from forerun.server.apis.api_errors import blaming, invalid
from forerun.server.apis.validation import JsonObject
from forerun.server.apis.wire_format import ServedModel
from forerun.server.http.scopes import scope_of

MAX_MESSAGES = 10_000
MAX_TOOLS = 1024

# Fields that go to `SamplingParams` under the same name.
_SAMPLING_FIELDS = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "ignore_eos", "cache_prompt"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty"),
)


def _joined(content: Any) -> Any:
    return joined_parts(content) if isinstance(content, list) else content


Content = Annotated[str, BeforeValidator(_joined)]
Budget = Annotated[int, Field(ge=-1)]  # in reasoning tokens; -1 is no limit
FunctionName = Annotated[str, Field(pattern=tool_offer.NAME_PATTERN)]


class Speculation(JsonObject):
    model_config = pydantic.ConfigDict(extra="forbid")

    draft_tokens: Annotated[
        Annotated[int, Field(ge=0, le=MAX_DRAFT_TOKENS)] | None,
        BeforeValidator(lambda value: None if value == "auto" else value),
    ] = None
    origins: bool = False


class CommonBody(JsonObject):
    """The fields common to all APIs. `SamplingParams` validates those of type Any."""

    model: str = ""
    stream: bool = False
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: Any = None
    top_k: Any = None
    min_p: Any = None
    repetition_penalty: Any = None
    frequency_penalty: Any = None
    presence_penalty: Any = None
    seed: Any = None
    ignore_eos: bool = False
    cache_salt: Annotated[str, Field(max_length=MAX_SALT_LENGTH)] | None = None
    cache_prompt: bool = True
    return_progress: bool = False
    user: Any = None
    safety_identifier: Any = None
    metadata: Any = None
    thinking_token_budget: Budget | None = None
    speculation: Speculation = Speculation()

    def params(
        self, defaults: SamplingParams, caller: str, fields: Mapping[str, str], **others: Any
    ) -> SamplingParams:
        """Builds the request's `SamplingParams`, with `others` as further arguments.

        `fields` maps a parameter to the API's name for it, for error messages.
        """
        values = {name: getattr(self, name) for name in _SAMPLING_FIELDS} | others
        user_id = self.metadata.get("user_id") if isinstance(self.metadata, dict) else None
        users = self.user, self.safety_identifier, user_id
        values["cache_salt"] = scope_of(self.cache_salt, caller, *users)
        if values.get("thinking_budget") is None:
            values["thinking_budget"] = self.thinking_token_budget
        if values.get("max_tokens") is None:
            values["max_tokens"] = defaults.max_tokens
        if self.temperature is None and defaults.temperature is None:
            values["temperature"] = 1.0
        # On other servers, a top_p of 0 means greedy, and "" means no stop string.
        if self.top_p == 0 and self.top_p is not False:
            values["top_p"] = 1e-9
        if isinstance(stops := values.get("stop"), str | list):
            values["stop"] = [
                stop for stop in ([stops] if isinstance(stops, str) else stops) if stop != ""
            ]
        try:
            return SamplingParams(**values)
        except ValueError:
            for name, value in values.items():
                with blaming(fields.get(name, name)):
                    SamplingParams(**{name: value})
            raise

    def check_drafter(self, served: ServedModel) -> None:
        if self.speculation.draft_tokens and not served.has_drafter:
            raise invalid("speculation.draft_tokens", "this server has no drafter; leave it out")


def checked_offer(
    functions: Sequence[tool_offer.Function], choice: Any, several: bool
) -> tuple[list[Tool], dict[str, Any]]:
    """Calls `tool_offer.offer`, limits the number of tools, and raises API errors."""
    if len(functions) > MAX_TOOLS:
        raise invalid("tools", f"there are more than the limit of {MAX_TOOLS}; offer fewer")
    with blaming("tools"):
        tool_offer.check_distinct(functions)
    with blaming("tool_choice"):
        return tool_offer.offer(functions, choice, several)

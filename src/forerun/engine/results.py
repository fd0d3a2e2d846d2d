"""What a request gives back."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

FinishReason: TypeAlias = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, kw_only=True)
class TokenLogprob:
    """A token's log-probability under the target, before any sampling option."""

    token_id: int
    token: str
    logprob: float
    top: tuple["TokenLogprob", ...] = ()


@dataclass(kw_only=True)
class Stats:
    """One answer's counts and times. Only passes that yield a token count.

    Prefill ends at the first token. `cached_tokens` are the prompt's tokens that an earlier request
    had computed already. `shared_passes` are the passes that also carried another request.
    """

    prompt_tokens: int
    completion_tokens: int = 0
    target_passes: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    cached_tokens: int = 0
    shared_passes: int = 0

    @property
    def tokens_per_second(self) -> float:
        """Decoding speed, which leaves out the first token."""
        return (self.completion_tokens - 1) / self.decode_seconds if self.decode_seconds else 0.0

    @property
    def acceptance(self) -> float:
        return self.accepted_tokens / self.drafted_tokens if self.drafted_tokens else 0.0

    @property
    def tokens_per_pass(self) -> float:
        return self.completion_tokens / self.target_passes if self.target_passes else 0.0


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """A function that the model wants called."""

    id: str = field(compare=False)
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Completion:
    """A whole answer. `token_ids` includes the end token, or the last of a stop string.

    `text` is all that the model wrote. `reasoning`, `content` and `tool_calls` are its parts.
    """

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    logprobs: list[TokenLogprob] | None
    stats: Stats
    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    others: list["Completion"] = field(default_factory=list)  # the other choices, if `n` > 1

    @property
    def choices(self) -> list["Completion"]:
        """All `n` answers to the prompt, this one first."""
        return [self, *self.others]

    @property
    def message(self) -> dict[str, Any]:
        """The answer as the next message of its conversation."""
        calls = [
            {
                "id": call.id,
                "type": "function",
                "function": {
                    "name": call.name,
                    "arguments": json.dumps(call.arguments, ensure_ascii=False),
                },
            }
            for call in self.tool_calls
        ]
        parts = {"reasoning_content": self.reasoning, "tool_calls": calls}
        present = {name: part for name, part in parts.items() if part}
        return {"role": "assistant", "content": self.content, **present}


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """One token, and the text that became certain with it. The last chunk carries the completion.

    `origin` names the drafter that guessed the token, or is "target". `refused` is the text of the
    likeliest guesses rejected in favour of this token, without any that came from another request's
    text. `reasoning` and `content` continue those parts of the answer. `index` is the number of the
    choice.
    """

    text: str
    token_id: int
    logprob: TokenLogprob | None
    origin: str
    refused: str
    completion: Completion | None
    reasoning: str = ""
    content: str = ""
    index: int = 0

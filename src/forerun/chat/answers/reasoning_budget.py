"""Forces a model's reasoning to close once it has used its budget of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from forerun.chat.answers.reasoning import CLOSE, OPEN, find_closer
from forerun.text import channels
from forerun.text.tokenizer import Tokenizer

# The opener and the closer of reasoning in each style, as the model spells them.
_MARKERS: dict[channels.Style | None, tuple[str, str]] = {
    None: (OPEN, CLOSE),
    "gemma": (f"{channels.GEMMA_OPEN}thought", channels.GEMMA_CLOSE),
    "harmony": (f"{channels.CHANNEL}analysis{channels.MESSAGE}", channels.END),
}


class ReasoningLimit(NamedTuple):
    """A request's reasoning budget before its answer begins. `start` makes the running form."""

    tokens: int
    style: channels.Style | None
    begun: bool  # the prompt has already opened the reasoning

    def start(self, tokenizer: Tokenizer) -> "ReasoningBudget":
        opener, closer = _MARKERS[self.style]
        closer_ids = tokenizer.encode(closer, False)
        # Some tokenizers put a space before any text.
        while len(closer_ids) > 1 and not tokenizer.decode(closer_ids[:1], True).strip():
            closer_ids = closer_ids[1:]
        return ReasoningBudget(tokenizer, opener, closer, closer_ids, self.tokens, self.begun)


@dataclass(frozen=True)
class ReasoningBudget:
    """A `Forcing` that counts reasoning tokens, and forces the closer when none are left.

    Its value depends only on the tokens so far, whether they were drafted or not.
    """

    tokenizer: Tokenizer
    opener: str
    closer: str
    closer_ids: Sequence[int]
    tokens_left: int
    is_open: bool
    tail: str = ""  # the latest reasoning text, or text that may become the opener
    forced_count: int = 0  # tokens of `closer_ids` that have been forced

    @property
    def forced(self) -> int | None:
        return (
            self.closer_ids[self.forced_count] if self.is_open and self.tokens_left <= 0 else None
        )

    def after(self, token: int) -> "ReasoningBudget | None":
        tail = self.tail + self.tokenizer.decode([token], True)
        if not self.is_open:
            # In harmony, the next message may be analysis again.
            tail = tail.lstrip().removeprefix(f"{channels.START}assistant")
            if tail.startswith(self.opener):
                return replace(self, is_open=True, tail="")
            may_open = self.opener.startswith(tail) or f"{channels.START}assistant".startswith(tail)
            return replace(self, tail=tail) if may_open else None
        forced = self.forced_count + 1 if token == self.forced else 0
        if forced == len(self.closer_ids) or find_closer(tail, 0, False, self.closer) >= 0:
            return replace(self, is_open=False, tail="", forced_count=0)
        # Keep enough for a closer and the quotes before it, but drop a closer already skipped.
        keep = len(self.closer) + 2 if tail.endswith(self.closer) else len(self.closer) + 1
        tail = tail[-keep:] if tail.endswith(self.closer) else tail[-keep:].replace(self.closer, "")
        return replace(self, tokens_left=self.tokens_left - 1, tail=tail, forced_count=forced)

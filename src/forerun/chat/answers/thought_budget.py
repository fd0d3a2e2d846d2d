"""Closes a thought once it has used its budget of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from forerun.chat.answers.reasoning import CLOSE, OPEN, closer_in
from forerun.text import channels
from forerun.text.tokenizer import Tokenizer

# What opens and what closes a thought, as the model spells them.
_MARKERS: dict[channels.Style | None, tuple[str, str]] = {
    None: (OPEN, CLOSE),
    "gemma": (f"{channels.GEMMA_OPEN}thought", channels.GEMMA_CLOSE),
    "harmony": (f"{channels.CHANNEL}analysis{channels.MESSAGE}", channels.END),
}


class ThoughtLimit(NamedTuple):
    """A request's budget, before its answer has begun."""

    tokens: int
    style: channels.Style | None
    begun: bool  # by the prompt

    def start(self, tokenizer: Tokenizer) -> "ThoughtBudget":
        opener, closer = _MARKERS[self.style]
        closing = tokenizer.encode(closer, False)
        # Some tokenizers put a space before any text.
        while len(closing) > 1 and not tokenizer.decode(closing[:1], True).strip():
            closing = closing[1:]
        return ThoughtBudget(tokenizer, opener, closer, closing, self.tokens, self.begun)


@dataclass(frozen=True)
class ThoughtBudget:
    """The `Forcing` of a thought's closer. It follows from the tokens alone, guessed or not."""

    tokenizer: Tokenizer
    opener: str
    closer: str
    closing: Sequence[int]
    left: int
    is_open: bool
    tail: str = ""  # the latest text of the thought, or the text that may open one
    closed_up_to: int = 0  # tokens of `closing` that have been forced

    @property
    def forced(self) -> int | None:
        return self.closing[self.closed_up_to] if self.is_open and self.left <= 0 else None

    def after(self, token: int) -> "ThoughtBudget | None":
        tail = self.tail + self.tokenizer.decode([token], True)
        if not self.is_open:
            # In harmony, the next message may be analysis again.
            tail = tail.lstrip().removeprefix(f"{channels.START}assistant")
            if tail.startswith(self.opener):
                return replace(self, is_open=True, tail="")
            may_open = self.opener.startswith(tail) or f"{channels.START}assistant".startswith(tail)
            return replace(self, tail=tail) if may_open else None
        forced = self.closed_up_to + 1 if token == self.forced else 0
        if forced == len(self.closing) or closer_in(tail, 0, False, self.closer) >= 0:
            return replace(self, is_open=False, tail="", closed_up_to=0)
        # Enough for a closer and the quotes before it, but not for one that has been passed over.
        kept = len(self.closer) + 2 if tail.endswith(self.closer) else len(self.closer) + 1
        tail = tail[-kept:] if tail.endswith(self.closer) else tail[-kept:].replace(self.closer, "")
        return replace(self, left=self.left - 1, tail=tail, closed_up_to=forced)

"""Keeps a text within a grammar, by llguidance's token masks."""

import re
from collections.abc import Collection, Sequence
from functools import cached_property

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from forerun.errors import DeadEnd, InputError, ModelError

_LONGEST_REASON = 300


def _reason(matcher: LLMatcher) -> str:
    """Without the place in, and the excerpt of, a grammar that the user never saw."""
    reason = re.split(r"\n +\d+ \||\n<non-verbose", matcher.get_error())[0]
    reason = re.sub(r"^at \S+ (failed to compile JSON schema: )?", "", reason)
    return " ".join(reason.replace("NoExtensionBias", "no text fits it").split())[:_LONGEST_REASON]


class GrammarCompiler:
    """Compiles grammars for one tokenizer, whose tokens it knows as bytes."""

    def __init__(self, tokenizer_json: str, width: int, end_tokens: Collection[int]) -> None:
        try:
            self._tokenizer = LLTokenizer(tokenizer_json, width, sorted(end_tokens))
        except ValueError as error:
            raise ModelError(f"grammars cannot be used with this tokenizer: {error}") from None

    def spelling(self, token: int) -> bytes:
        return self._tokenizer.decode_bytes([token])

    def is_opaque(self, token: int) -> bool:
        """Whether a grammar has to name it by its id."""
        return self._tokenizer.is_special_token(token)

    def compile(self, lark: str) -> "GrammarState":
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, lark, log_level=0, limits=limits)
        matcher.compute_bitmask()
        if matcher.is_error():
            raise InputError(f"this schema cannot be enforced: {_reason(matcher)}")
        return GrammarState(matcher)


class GrammarState:
    """One place in a grammar. It never changes, so a refused guess leaves no trace."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher
        self._next: dict[int, GrammarState] = {}

    def fork(self) -> "GrammarState":
        """For another request. States remember their successors, so a shared one would hoard."""
        return GrammarState(self._matcher.deep_copy())

    @cached_property
    def _mask(self) -> bytes:
        return self._matcher.compute_bitmask()

    def forbidden(self, width: int) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._mask, np.uint8)
        # After an error the mask allows only the end token, which would pass for a clean finish.
        if self._matcher.is_error():
            raise DeadEnd(f"the grammar gave up ({_reason(self._matcher)}); simplify the schema")
        forbidden: NDArray[np.bool_] = np.unpackbits(bits, count=width, bitorder="little") == 0
        return forbidden

    def after(self, tokens: Sequence[int]) -> "GrammarState":
        state = self
        for token in tokens:
            if token not in state._next:
                matcher = state._matcher.deep_copy()
                matcher.consume_token(token)
                state._next[token] = GrammarState(matcher)
            state = state._next[token]
        return state

    def forced(self) -> list[int]:
        """The tokens that must come next, if any."""
        return self._matcher.deep_copy().compute_ff_tokens()

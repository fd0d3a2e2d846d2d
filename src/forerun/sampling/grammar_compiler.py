"""Compiles grammars and makes their token masks, with llguidance.

A grammar can crash or stall that library, so `open_grammar` and `advance` run only in a worker.
"""

import re
from collections.abc import Collection, Sequence
from contextvars import ContextVar
from typing import NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from forerun.config import MAX_DRAFT_TOKENS
from forerun.errors import InputError, ModelError

_MAX_REASON_LENGTH = 300
# An optional property takes four items, and the default of 2,000 would allow only 500.
_LIMITS = LLParserLimits(max_items_in_row=5000, step_max_items=200_000, verbose_errors=False)

_matchers = ContextVar[dict[int, LLMatcher]]("matchers")  # one grammar's states, by number


class Mask(NamedTuple):
    """What a grammar allows in one state."""

    bits: bytes  # one for each token
    forced: Sequence[int] = ()  # the tokens that must come next, if any
    error: str = ""  # why the grammar cannot go on
    is_lost: bool = False  # whether the error is the worker's fault, and not the grammar's


class GrammarCompiler:
    """Compiles grammars for one tokenizer, whose tokens it knows as bytes.

    `size` covers both the tokenizer and the model's logits.
    """

    def __init__(self, tokenizer_json: str, size: int, end_tokens: Collection[int]) -> None:
        try:
            self._tokenizer = LLTokenizer(tokenizer_json, size, sorted(end_tokens))
        except ValueError as error:
            raise ModelError(f"grammars cannot be used with this tokenizer: {error}") from None

    def is_opaque(self, token: int) -> bool:
        """Whether a token is special, so that a grammar has to name it by its id."""
        return self._tokenizer.is_special_token(token)

    def open_grammar(self, text: str) -> tuple[Mask, list[str]]:
        """Compiles a grammar as state 0. Returns its mask, and the keywords left unenforced."""
        matcher = LLMatcher(self._tokenizer, text, log_level=0, limits=_LIMITS)
        _matchers.set({0: matcher})
        if (mask := _mask(matcher)).error:
            raise InputError(f"this cannot be enforced: {mask.error}")
        warnings = "\n".join(matcher.get_grammar_warnings())
        return mask, re.findall(r'oneOf|(?<=")[$a-zA-Z]{1,32}(?=")', warnings)


def advance(_resident: object, state: int, parent: int, token: int, dropped: list[int]) -> Mask:
    """Makes `state` from `parent` and a token, and returns its mask. Frees the `dropped` states."""
    matchers = _matchers.get()
    matcher = matchers[state] = matchers[parent].deep_copy()
    for number in dropped:
        del matchers[number]
    matcher.consume_token(token)
    return _mask(matcher)


def grammar_error(grammar: str) -> str:
    """llguidance's error for a grammar, or "" if the grammar is valid."""
    return LLMatcher.validate_grammar(grammar)


def _mask(matcher: LLMatcher) -> Mask:
    bits = matcher.compute_bitmask()
    # After an error the mask allows only the end token, which would pass for a clean finish.
    if matcher.is_error():
        return Mask(b"", error=_reason(matcher))
    return Mask(bits, matcher.compute_ff_tokens()[:MAX_DRAFT_TOKENS])


def _reason(matcher: LLMatcher) -> str:
    """The matcher's error, without its location in and excerpt of a grammar the user never saw."""
    reason = re.split(r"\n +\d+ \||\n<non-verbose", matcher.get_error())[0]
    reason = re.sub(r"^at \S+ (failed to compile JSON schema: )?", "", reason)
    return " ".join(reason.replace("NoExtensionBias", "no text fits it").split())[
        :_MAX_REASON_LENGTH
    ]

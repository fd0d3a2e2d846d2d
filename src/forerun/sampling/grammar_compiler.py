"""Compiles grammars and makes their token masks, with llguidance.

A grammar can crash or stall that library, so `open_grammar` and `advance` run only in a worker.
"""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from forerun.config import MAX_DRAFT_TOKENS
from forerun.errors import InputError, ModelError

_LONGEST_REASON = 300
# An optional property takes four items, and the default of 2,000 would allow only 500.
_LIMITS = LLParserLimits(max_items_in_row=5000, step_max_items=200_000, verbose_errors=False)

_matchers: dict[int, LLMatcher] = {}  # the states of this worker's one grammar, by number


class Mask(NamedTuple):
    """What a grammar allows in one state."""

    bits: bytes  # one for each token
    forced: Sequence[int] = ()  # the tokens that must come next, if any
    error: str = ""  # why it cannot go on
    is_lost: bool = False  # the error is its worker's, and not the grammar's


class GrammarCompiler:
    """Compiles grammars for one tokenizer, whose tokens it knows as bytes.

    `size` covers both the tokenizer and the model's logits.
    """

    def __init__(self, tokenizer_json: str, size: int, end_tokens: Collection[int]) -> None:
        try:
            self._tokenizer = LLTokenizer(tokenizer_json, size, sorted(end_tokens))
        except ValueError as error:
            raise ModelError(f"grammars cannot be used with this tokenizer: {error}") from None

    def spelling(self, token: int) -> bytes:
        return self._tokenizer.decode_bytes([token])

    def is_opaque(self, token: int) -> bool:
        """Whether a grammar has to name it by its id."""
        return self._tokenizer.is_special_token(token)

    def open_grammar(self, text: str) -> tuple[Mask, list[str]]:
        """Makes state 0. Also returns the keywords that llguidance has left unenforced."""
        matcher = _matchers[0] = LLMatcher(self._tokenizer, text, log_level=0, limits=_LIMITS)
        if (mask := _mask(matcher)).error:
            raise InputError(f"this cannot be enforced: {mask.error}")
        warnings = "\n".join(matcher.get_grammar_warnings())
        return mask, re.findall(r'oneOf|(?<=")[$a-zA-Z]{1,32}(?=")', warnings)


def advance(_resident: object, state: int, parent: int, token: int, dropped: list[int]) -> Mask:
    """Makes the state that follows another after a token, and forgets some."""
    matcher = _matchers[state] = _matchers[parent].deep_copy()
    for number in dropped:
        del _matchers[number]
    matcher.consume_token(token)
    return _mask(matcher)


def fault_of(grammar: str) -> str:
    """Why llguidance refuses a grammar, or nothing."""
    return LLMatcher.validate_grammar(grammar)


def _mask(matcher: LLMatcher) -> Mask:
    bits = matcher.compute_bitmask()
    # After an error the mask allows only the end token, which would pass for a clean finish.
    if matcher.is_error():
        return Mask(b"", error=_reason(matcher))
    return Mask(bits, matcher.compute_ff_tokens()[:MAX_DRAFT_TOKENS])


def _reason(matcher: LLMatcher) -> str:
    """Without the place in, and the excerpt of, a grammar that the user never saw."""
    reason = re.split(r"\n +\d+ \||\n<non-verbose", matcher.get_error())[0]
    reason = re.sub(r"^at \S+ (failed to compile JSON schema: )?", "", reason)
    return " ".join(reason.replace("NoExtensionBias", "no text fits it").split())[:_LONGEST_REASON]

"""Works out how an answer is to be written, and compiles the grammar that holds it to that."""

import logging
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from forerun.chat import reasoning
from forerun.chat.answer_format import AnswerFormat
from forerun.chat.encoder import ChatEncoder
from forerun.chat.query import Blame, Query
from forerun.errors import InputError, ModelError

if TYPE_CHECKING:
    from forerun.sampling.grammar import GrammarCompiler, GrammarState

_log = logging.getLogger("forerun")


class StructuredOutput:
    """One model's formats and grammars. Nothing is built until one is asked for."""

    def __init__(self, encoder: ChatEncoder, vocabulary: int, end_tokens: Collection[int]) -> None:
        self._encoder, self._tokenizer = encoder, encoder.tokenizer
        self._vocabulary, self._end_tokens = vocabulary, end_tokens

    @cached_property
    def compiler(self) -> "GrammarCompiler | None":
        """None if grammars cannot be used with the tokenizer."""
        from forerun.sampling.grammar import GrammarCompiler  # llguidance is slow to import

        try:
            return GrammarCompiler(
                self._tokenizer.core.to_str(), self._vocabulary, self._end_tokens
            )
        except ModelError as error:
            _log.warning("%s", error)
            return None

    def format(self, query: Query, prompt: Sequence[int]) -> AnswerFormat:
        if not query.splits_answer:
            return AnswerFormat()
        template, ids = self._encoder.template_for(query.tools), self._tokenizer.vocabulary
        thinks = template.thinks or reasoning.CLOSE in ids
        markers = [reasoning.OPEN, reasoning.CLOSE] * thinks
        markers += template.syntax.markers * bool(query.tools)
        ending, compiler = self._tokenizer.decode(prompt[-16:], True), self.compiler
        return AnswerFormat(
            template.syntax,
            query.constraint.several_calls,
            reasoning.thinking_after(ending) if thinks else "no",
            {m: ids[m] for m in markers if m in ids and compiler and compiler.is_opaque(ids[m])},
        )

    def grammar(self, query: Query, format: AnswerFormat, blame: Blame) -> "GrammarState | None":
        schema, must_call = query.constraint.schema, query.constraint.must_call
        if schema is None and not must_call:
            return None
        if not must_call:
            with blame("schema"):  # alone first, or its faults would pass for the tools'
                grammar = self._compile(format.grammar(schema, []))
            if not query.tools:
                return grammar
        with blame("tools"):
            return self._compile(format.grammar(None if must_call else schema, query.tools))

    def spelling(self, token: int) -> bytes:
        """A token's bytes, which may be only a part of a character."""
        if self.compiler:
            return self.compiler.spelling(token)
        return self._tokenizer.decode([token], keep_special=True).encode()

    def _compile(self, lark: str) -> "GrammarState":
        if self.compiler is None:
            raise InputError("grammars cannot be used with this model's tokenizer")
        return self.compiler.compile(lark)

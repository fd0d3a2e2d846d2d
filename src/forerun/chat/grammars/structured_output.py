"""Works out an answer's format, and the grammar that enforces it."""

import contextlib
import logging
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from forerun.chat.answers import reasoning
from forerun.chat.answers.answer_format import AnswerFormat
from forerun.chat.answers.reasoning_budget import ReasoningLimit
from forerun.chat.grammars.grammar_writer import GrammarText, GrammarWriter
from forerun.chat.query import Blame, Query, QueryPart
from forerun.chat.templates.encoder import ChatEncoder
from forerun.errors import InputError, ModelError
from forerun.sampling.params import SamplingParams
from forerun.system.confinement import untimed
from forerun.text.byte_codec import ByteCodec
from forerun.text.channels import MARKERS, Channels
from forerun.utils.portable import Portable

if TYPE_CHECKING:
    from forerun.sampling.grammar_compiler import GrammarCompiler

_log = logging.getLogger("forerun")


class StructuredOutput(Portable):
    """Builds one model's answer formats and grammars. The compiler is built on first use."""

    def __init__(self, encoder: ChatEncoder, vocabulary: int, end_tokens: Collection[int]) -> None:
        self._encoder, self._tokenizer = encoder, encoder.tokenizer
        self._vocabulary, self._end_tokens = vocabulary, end_tokens

    @cached_property
    def compiler(self) -> "GrammarCompiler | None":
        """The grammar compiler, or None if grammars cannot be used with the tokenizer."""
        # llguidance is slow to import.
        from forerun.sampling.grammar_compiler import GrammarCompiler

        size = max([self._vocabulary, *(id + 1 for id in self._tokenizer.vocabulary.values())])
        try:
            with untimed():
                return GrammarCompiler(self._tokenizer.core.to_str(), size, self._end_tokens)
        except ModelError as error:
            _log.warning("%s", error)
            return None

    def thinking(
        self, query: Query, prompt: Sequence[int], begun: str | None
    ) -> reasoning.Thinking | None:
        """Returns where the prompt leaves the model's reasoning, or None if it never reasons.

        `begun` is the partial answer, if the model is to continue one.
        """
        template = self._encoder.template_for(query.tools)
        has_closer = self._tokenizer.core.token_to_id(reasoning.CLOSE) is not None
        if not (template.thinks or template.channel_style or has_closer):
            return None
        if begun and begun.strip():
            is_open = begun.lstrip().startswith(reasoning.OPEN) and reasoning.CLOSE not in begun
            return "does" if is_open else "no"
        return reasoning.thinking_after(self._tokenizer.decode(prompt[-16:], True))

    def reasoning_limit(
        self, query: Query, params: SamplingParams, thinking: reasoning.Thinking | None
    ) -> ReasoningLimit | None:
        if thinking in (None, "no"):
            return None
        template, budget = self._encoder.template_for(query.tools), params.thinking_budget
        is_off = params.chat_template_kwargs.get("enable_thinking") is False
        if is_off and thinking == "may" and not template.has_switch:
            budget = 0  # the template has no switch for turning reasoning off
        style = template.channel_style
        return None if budget is None else ReasoningLimit(budget, style, thinking == "does")

    def channels(self, query: Query, continues: bool, in_reasoning: bool) -> Channels | None:
        if not (style := self._encoder.template_for(query.tools).channel_style):
            return None
        found = {marker: self._tokenizer.core.token_to_id(marker) for marker in MARKERS[style]}
        ids = {id: marker for marker, id in found.items() if id is not None}
        return Channels(style, ids, continues, in_reasoning) if len(ids) == len(found) else None

    def format(self, query: Query, thinking: reasoning.Thinking | None) -> AnswerFormat:
        if not query.splits_answer:
            return AnswerFormat()
        syntax = self._encoder.template_for(query.tools).syntax
        markers = [reasoning.OPEN, reasoning.CLOSE] if thinking else []
        markers += syntax.markers * bool(query.tools)
        found = {marker: self._tokenizer.core.token_to_id(marker) for marker in markers}
        ids = {m: id for m, id in found.items() if id is not None and self._is_opaque(query, id)}
        several = query.constraint.parallel_calls
        return AnswerFormat(syntax, several, thinking or "no", ids, previews=query.streams)

    def _is_opaque(self, query: Query, token: int) -> bool:
        """Whether a token is special, so that only its id identifies it.

        If the query can have no grammar, this avoids building the compiler.
        """
        if query.tools or query.constraint.constrains_text:
            return bool(self.compiler and self.compiler.is_opaque(token))
        return token in self._tokenizer.control_spellings

    def grammars(
        self, query: Query, format: AnswerFormat, blame: Blame
    ) -> list[tuple[QueryPart, GrammarText]]:
        """Writes the query's grammars, for `CheckedQuery.grammars`."""
        constraint, grammars = query.constraint, list[tuple[QueryPart, GrammarText]]()
        parts: list[QueryPart] = (
            ["constraint"] if constraint.constrains_text and not constraint.must_call else []
        )
        tools = query.callable_tools
        if tools and (parts or constraint.must_call or constraint.strict_tools):
            parts.append("tools")
        if not parts and len(tools) < len(query.tools) and self.compiler:
            parts.append("tools")  # without a grammar, a withheld tool's call would come as text
        for part in parts:
            with blame(part):
                if self.compiler is None:
                    raise InputError("grammars cannot be used with this model's tokenizer")
                writer = GrammarWriter(
                    format, constraint, self._tokenizer.control_spellings.values()
                )
                grammars.append((part, writer.write(tools if part == "tools" else ())))
        return grammars

    def spelling(self, token: int) -> bytes:
        """A token's bytes, which may be only a part of a character."""
        spelt = self._codec.spelling(token) if self._codec else b""
        return spelt or self._tokenizer.decode([token], keep_special=True).encode()

    @cached_property
    def _codec(self) -> ByteCodec | None:
        with contextlib.suppress(ModelError):
            return ByteCodec(self._tokenizer)
        return None

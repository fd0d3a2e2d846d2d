"""Writes a text completion's choice."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from forerun.chat.answers.events import End, TextDelta
from forerun.chat.processor import ChatProcessor
from forerun.chat.query import Choice
from forerun.engine.request import RequestOptions
from forerun.engine.results import Chunk, TokenLogprob
from forerun.server.apis.openai.choices import MIN_LOGPROB, token_text
from forerun.server.apis.wire_format import Json
from forerun.text.detokenizer import Detokenizer

_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
_Row = tuple[str, float | None, dict[str, float] | None, int]


@dataclass
class PromptText:
    """A prompt's text and logprobs, shared by all of its choices."""

    echo: str | None  # the prompt's text, if the reply echoes it
    length: int  # in characters
    offsets: Sequence[int]  # where each token starts in the text, if the prompt is scored
    rows: Sequence[_Row] = ()  # the tokens' logprobs, filled in by the first choice


class TextWriter:
    """The `ChoiceWriter` for text. With `only_echo`, the one generated token is left out."""

    empty_piece: ClassVar[Json] = {"text": ""}

    def __init__(
        self,
        choice: Choice,
        chat: ChatProcessor,
        prompt: PromptText,
        streams: bool,
        only_echo: bool,
        options: RequestOptions,
    ) -> None:
        self.request, self._parser = choice
        self.completion_tokens = 0
        self._spelling = chat.structure.spelling
        self._prompt, self._streams, self._only_echo = prompt, streams, only_echo
        # The engine's text is held back near a stop string, so it cannot say where a token begins.
        self._text = Detokenizer(
            chat.tokenizer, self.request.sequence.tokens, None, options.shows_controls
        )
        self._offset = prompt.length
        self._texts: list[str] = []
        self._rows: list[_Row] = []
        self._reason: str | None = None

    def pieces(self, chunk: Chunk) -> list[Json]:
        first, events = not self.completion_tokens, self._parser.push(chunk)
        if first and self._prompt.offsets and not self._prompt.rows:
            self._prompt.rows = self._prompt_rows()
        text, rows = "", []
        if self._only_echo:
            self._reason = "length"
        else:
            self.completion_tokens += 1
            text = "".join(event.text for event in events if isinstance(event, TextDelta))
            self._reason = next((event.reason for event in events if isinstance(event, End)), None)
            if chunk.logprob:
                rows.append(
                    self._row(chunk.token_id, chunk.logprob, self._offset, self._token_name)
                )
                self._offset += len(self._text.push(chunk.token_id))
        if self._streams:
            return [self._piece(text, rows, first)]
        self._texts.append(text)
        self._rows += rows
        return []

    def whole(self) -> Json:
        return self._piece("".join(self._texts), self._rows, with_prompt=True)

    def _piece(self, text: str, rows: list[_Row], with_prompt: bool) -> Json:
        if with_prompt:
            text, rows = (self._prompt.echo or "") + text, [*self._prompt.rows, *rows]
        columns = dict(zip(_COLUMNS, zip(*rows, strict=True), strict=True)) if rows else None
        return {"text": text, "logprobs": columns, "finish_reason": self._reason}

    def _prompt_rows(self) -> list[_Row]:
        entries = [None, *self.request.prompt_logprobs]
        tokens, cached_name = self.request.sequence.tokens, functools.cache(self._token_name)
        return [
            self._row(tokens[position], entry, offset, cached_name)
            for position, (entry, offset) in enumerate(
                zip(entries, self._prompt.offsets, strict=True)
            )
        ]

    def _token_name(self, token: int) -> str:
        return token_text(self._spelling(token))

    @staticmethod
    def _row(
        token: int, entry: TokenLogprob | None, offset: int, name: Callable[[int], str]
    ) -> _Row:
        if entry is None:
            return name(token), None, None, offset
        top: dict[str, float] = {}
        for other in (*entry.top, entry):
            top.setdefault(name(other.token_id), max(other.logprob, MIN_LOGPROB))
        return name(token), max(entry.logprob, MIN_LOGPROB), top, offset

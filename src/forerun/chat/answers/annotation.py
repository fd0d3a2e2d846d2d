"""Adds an answer's reasoning, content and tool calls to the Python API's results."""

import json
import secrets
from dataclasses import replace

from forerun.chat.answers import events
from forerun.chat.answers.answer_parser import AnswerParser
from forerun.engine.results import Chunk, ToolCall


class Annotator:
    """Fills in the reasoning, content and tool calls of one answer's chunks, given in order."""

    def __init__(self, parser: AnswerParser) -> None:
        self._parser = parser
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._calls: list[ToolCall] = []

    def __call__(self, chunk: Chunk) -> Chunk:
        reasoning, content, completion = "", "", chunk.completion
        for event in self._parser.push(chunk):
            match event:
                case events.ReasoningDelta(text):
                    reasoning += text
                case events.TextDelta(text):
                    content += text
                case events.ToolCall(name, arguments):
                    id = f"call_{secrets.token_hex(12)}"
                    self._calls.append(ToolCall(id=id, name=name, arguments=json.loads(arguments)))
                case events.End(reason) if completion:
                    completion = replace(
                        completion,
                        finish_reason=reason,
                        reasoning="".join(self._reasoning) + reasoning,
                        content="".join(self._content) + content,
                        tool_calls=self._calls,
                    )
        self._reasoning.append(reasoning)
        self._content.append(content)
        return replace(chunk, reasoning=reasoning, content=content, completion=completion)

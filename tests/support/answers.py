"""Answers that go through the parser without an engine."""

from forerun.chat.answers.answer_format import AnswerFormat
from forerun.chat.answers.answer_parser import AnswerParser
from forerun.chat.answers.events import ReasoningDelta, TextDelta
from forerun.chat.tools.call_reader import KnownTools
from forerun.chat.tools.parameter_schemas import parameter_types
from forerun.engine.results import Chunk, Completion
from tools import TOOLS


def chunk(text, reason=None):
    end = Completion(text="", token_ids=[], finish_reason=reason, logprobs=None, stats=None)
    completion = end if reason else None
    return Chunk(text=text, token_id=0, logprob=None, origin="", refused="", completion=completion)


def known(tools):
    return KnownTools(
        {tool["function"]["name"]: parameter_types(tool["function"]) for tool in tools}
    )


def events_of(pieces, syntax, thinking="no", reason="stop", tools=TOOLS):
    """Deltas that follow each other are joined, as a client joins them."""
    format = AnswerFormat(syntax=syntax, parallel_calls=True, thinking=thinking)
    parser, events = AnswerParser(format, known(tools)), []
    *earlier, last = pieces
    for one in (*map(chunk, earlier), chunk(last, reason)):
        for event in parser.push(one):
            is_delta = isinstance(event, TextDelta | ReasoningDelta)
            if is_delta and events and type(events[-1]) is type(event):
                event = type(event)(events.pop().text + event.text)
            events.append(event)
    return events

"""A chat's turns, kept within the context."""

import bisect

from forerun.chat.messages import Message
from forerun.chat.processor import ChatProcessor
from forerun.engine.request import Request
from forerun.errors import PromptTooLong
from forerun.sampling.params import SamplingParams

_DEFAULT_ANSWER_ROOM = 1024  # tokens, when the request has no max_tokens


def answer_room(params: SamplingParams, context: int) -> int:
    """Returns how many tokens to leave free for the answer when a history is truncated."""
    return min(params.max_tokens or _DEFAULT_ANSWER_ROOM, context // 4)


class Conversation:
    """The history of a chat. It drops the oldest turns when the context runs short."""

    def __init__(
        self, chat: ChatProcessor, context: int, params: SamplingParams, system: str | None
    ) -> None:
        self._chat, self._params = chat, params
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[Message] = []  # questions and answers in turn
        self._max_prompt_tokens = context - answer_room(params, context)

    @property
    def messages(self) -> list[Message]:
        return [*self._system, *self._turns]

    def clear(self) -> None:
        self._turns.clear()

    def ask(self, question: str) -> tuple[Request, int]:
        """Returns the request for a question, and how many of the oldest turns were dropped."""
        turns = len(self._turns) // 2
        request, dropped = self._request_if_fits(question, turns, self._max_prompt_tokens), 0
        if request is None:
            # The turns that remain must be prefilled again, so make room for several at once.
            kept = self._max_turns(question, self._max_prompt_tokens * 2 // 3)
            request, dropped = self._request(question, kept), turns - kept
        del self._turns[: 2 * dropped]
        return request, dropped

    def add_turn(self, question: str, answer: Message) -> None:
        self._turns += [{"role": "user", "content": question}, answer]

    def _max_turns(self, question: str, max_prompt_tokens: int) -> int:
        """Returns how many of the newest turns fit within `max_prompt_tokens`.

        The search doubles and then bisects, so its cost depends on the turns that are kept.
        """

        def too_many(turns: int) -> bool:
            return self._request_if_fits(question, turns, max_prompt_tokens) is None

        held, bound = len(self._turns) // 2, 1
        while bound < held and not too_many(bound):
            bound *= 2
        unknown = range(bound // 2 + 1, min(bound, held))
        return bound // 2 + bisect.bisect_left(unknown, True, key=too_many)

    def _request_if_fits(self, question: str, turns: int, max_prompt_tokens: int) -> Request | None:
        try:
            request = self._request(question, turns)
        except PromptTooLong:
            return None
        return request if request.stats.prompt_tokens <= max_prompt_tokens else None

    def _request(self, question: str, turns: int) -> Request:
        newest = self._turns[len(self._turns) - 2 * turns :]
        asked = {"role": "user", "content": question}
        return self._chat.request([*self._system, *newest, asked], self._params)

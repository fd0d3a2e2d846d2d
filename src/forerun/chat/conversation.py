"""A chat's turns, kept within the context."""

import bisect

from forerun.chat.messages import Message
from forerun.chat.processor import ChatProcessor
from forerun.engine.request import Request
from forerun.errors import PromptTooLong
from forerun.sampling.params import SamplingParams

_MOST_ANSWER_ROOM = 1024


def answer_room(params: SamplingParams, context: int) -> int:
    """The tokens that a history leaves free when it is shortened."""
    return min(params.max_tokens or _MOST_ANSWER_ROOM, context // 4)


class Conversation:
    """The history of a chat. It drops the oldest turns when the context runs short."""

    def __init__(
        self, chat: ChatProcessor, context: int, params: SamplingParams, system: str | None
    ) -> None:
        self._chat, self._params = chat, params
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[Message] = []  # questions and answers in turn
        self._longest = context - answer_room(params, context)

    @property
    def messages(self) -> list[Message]:
        return [*self._system, *self._turns]

    def clear(self) -> None:
        self._turns.clear()

    def ask(self, question: str) -> tuple[Request, int]:
        """Also returns how many of the oldest turns had to go."""
        turns = len(self._turns) // 2
        request, dropped = self._fitting(question, turns, self._longest), 0
        if request is None:
            # All that is left has to be read anew, so make room for several turns at once.
            kept = self._most_turns(question, self._longest * 2 // 3)
            request, dropped = self._request(question, kept), turns - kept
        del self._turns[: 2 * dropped]
        return request, dropped

    def note_answer(self, question: str, answer: Message) -> None:
        self._turns += [{"role": "user", "content": question}, answer]

    def _most_turns(self, question: str, longest: int) -> int:
        """Doubles from the newest turn and then bisects, so the cost follows what is kept."""

        def too_many(turns: int) -> bool:
            return self._fitting(question, turns, longest) is None

        held, bound = len(self._turns) // 2, 1
        while bound < held and not too_many(bound):
            bound *= 2
        unknown = range(bound // 2 + 1, min(bound, held))
        return bound // 2 + bisect.bisect_left(unknown, True, key=too_many)

    def _fitting(self, question: str, turns: int, longest: int) -> Request | None:
        try:
            request = self._request(question, turns)
        except PromptTooLong:
            return None
        return request if request.stats.prompt_tokens <= longest else None

    def _request(self, question: str, turns: int) -> Request:
        newest = self._turns[len(self._turns) - 2 * turns :]
        asked = {"role": "user", "content": question}
        return self._chat.request([*self._system, *newest, asked], self._params)

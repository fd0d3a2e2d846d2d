"""A chat's turns, kept within the context."""

from forerun.chat.messages import Message
from forerun.chat.processor import ChatProcessor
from forerun.engine.request import Request
from forerun.errors import PromptTooLong
from forerun.sampling.params import SamplingParams

_MOST_ANSWER_ROOM = 1024


class Conversation:
    """The history of a chat. It drops the oldest turns when the context runs short."""

    def __init__(
        self, chat: ChatProcessor, context: int, params: SamplingParams, system: str | None
    ) -> None:
        self._chat, self._params = chat, params
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[Message] = []  # questions and answers in turn
        self._longest = context - min(params.max_tokens or _MOST_ANSWER_ROOM, context // 4)

    def clear(self) -> None:
        self._turns.clear()

    def ask(self, question: str) -> tuple[Request, int]:
        """Also returns how many of the oldest turns had to go."""
        request, dropped = self._fitting(question, self._longest)
        if dropped:
            # All that is left has to be read anew, so make room for several turns at once.
            request, dropped = self._fitting(question, self._longest * 2 // 3)
        del self._turns[: 2 * dropped]
        return request, dropped

    def note_answer(self, question: str, answer: str) -> None:
        self._turns += [
            {"role": "user", "content": question},
            {"role": "assistant", "content": answer},
        ]

    def _fitting(self, question: str, longest: int) -> tuple[Request, int]:
        def without(turns: int) -> Request:
            asked = {"role": "user", "content": question}
            messages = [*self._system, *self._turns[2 * turns :], asked]
            return self._chat.request(messages, self._params)

        alone = without(len(self._turns) // 2)
        for dropped in range(len(self._turns) // 2):
            try:
                request = without(dropped)
            except PromptTooLong:
                continue
            if request.stats.prompt_tokens <= longest:
                return request, dropped
        return alone, len(self._turns) // 2

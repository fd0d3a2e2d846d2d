"""Which turns a chat drops, and what it costs to find them."""

import pytest

from forerun import SamplingParams
from forerun.chat.conversation import Conversation
from forerun.chat.processor import ChatProcessor
from loaded import Loaded

PARAMS = SamplingParams(max_tokens=8)


def conversation_of(chat, context, turns):
    conversation = Conversation(chat, context, PARAMS, "S")
    for _ in range(turns):
        conversation.add_turn("q", {"role": "assistant", "content": "a"})
    return conversation


def test_as_many_turns_stay_as_fit_in_two_thirds_of_the_room(roomy):
    chat = Loaded(roomy, draft="none").runtime.chat
    alone, one = (conversation_of(chat, 999, n).ask("Q")[0].stats.prompt_tokens for n in (0, 1))
    for context in range(40, 700, 23):
        for turns in (0, 1, 2, 7, 16, 30):
            room = context - PARAMS.max_tokens
            fit, stay = (max(most - alone, 0) // (one - alone) for most in (room, room * 2 // 3))
            kept = turns if turns <= fit else stay
            request, dropped = conversation_of(chat, context, turns).ask("Q")
            assert dropped == turns - kept
            assert request.stats.prompt_tokens == alone + kept * (one - alone)


@pytest.mark.parametrize("turns", [200, 2000])
def test_dropping_reads_the_history_about_once(tiny, monkeypatch, turns):
    sizes, request = [], ChatProcessor.request

    def counting(self, messages, *rest):
        sizes.append(len(messages))
        return request(self, messages, *rest)

    monkeypatch.setattr(ChatProcessor, "request", counting)
    chat = Loaded(tiny, draft="none").runtime.chat
    assert conversation_of(chat, 256, turns).ask("Q")[1] == turns - 5
    assert sum(sizes) < 2 * turns + 100

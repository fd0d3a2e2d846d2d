"""Drops the oldest messages of a conversation that has outgrown the context."""

import bisect
import itertools
from dataclasses import replace
from typing import cast

from forerun.chat.conversation import answer_room
from forerun.chat.processor import ChatProcessor
from forerun.chat.query import Query
from forerun.server.apis.exchange import Json


def truncated(chat: ChatProcessor, query: Query) -> Query:
    """The opening instructions and the user's last message stay. A call goes with its results."""
    turns = cast(list[Json], query.prompts[0])
    roles = [turn["role"] for turn in turns]
    opening = len(list(itertools.takewhile(("system", "developer").__contains__, roles)))
    question = max((at for at, role in enumerate(roles) if role == "user"), default=len(turns))
    longest = chat.context - answer_room(query.params, chat.context)

    texts = (f"{turn['content']}{turn.get('tool_calls', '')}" for turn in turns)
    sizes = [len(chat.tokenizer.encode(text, False)) for text in texts]

    def kept(cut: int) -> list[Json]:
        return turns[:opening] + turns[question : question + (question < cut)] + turns[cut:]

    def fits(cut: int) -> bool:
        if sum(sizes[cut:]) > 2 * longest:  # which spares rendering a huge conversation
            return False
        return len(chat.prompt_tokens(replace(query, prompts=[kept(cut)]))) <= longest

    # Cuts lie about a quarter of the context apart, so that the next turns keep their prefix.
    cuts, passed, latest = [opening], 0, opening
    for at in range(opening + 1, len(turns)):
        passed += sizes[at - 1]
        if roles[at] == "user" or (at > question and roles[at] != "tool"):
            latest = at
            if passed >= chat.context // 4:
                cuts, passed = [*cuts, at], 0
    if fits(opening):
        return query
    cut = [*cuts, latest][bisect.bisect_left(cuts, True, 1, key=fits)]
    return replace(query, prompts=[kept(cut)])

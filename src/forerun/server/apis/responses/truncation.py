"""Drops the oldest messages of a conversation that has outgrown the context."""

import bisect
import itertools
from dataclasses import replace
from typing import cast

from forerun.chat.conversation import answer_room
from forerun.chat.processor import ChatProcessor
from forerun.chat.query import Query
from forerun.server.apis.wire_format import Json


def truncated(chat: ChatProcessor, query: Query) -> Query:
    """Returns the query with its oldest messages dropped until it fits, if it can.

    The leading instructions and the last user message stay. A call is dropped with its results.
    """
    turns = cast(list[Json], query.prompts[0])
    roles = [turn["role"] for turn in turns]
    prefix_end = len(list(itertools.takewhile(("system", "developer").__contains__, roles)))
    last_user = max(
        (index for index, role in enumerate(roles) if role == "user"), default=len(turns)
    )
    max_prompt = chat.context - answer_room(query.params, chat.context)

    texts = (f"{turn['content']}{turn.get('tool_calls', '')}" for turn in turns)
    sizes = [len(chat.tokenizer.encode(text, False)) for text in texts]

    def kept(cut: int) -> list[Json]:
        return turns[:prefix_end] + turns[last_user : last_user + (last_user < cut)] + turns[cut:]

    def fits(cut: int) -> bool:
        if sum(sizes[cut:]) > 2 * max_prompt:  # avoids rendering a huge conversation
            return False
        return len(chat.prompt_tokens(replace(query, prompts=[kept(cut)]))) <= max_prompt

    # Cuts lie about a quarter of the context apart, so that the next turns keep their prefix.
    cuts, since_cut, latest_cut = [prefix_end], 0, prefix_end
    for index in range(prefix_end + 1, len(turns)):
        since_cut += sizes[index - 1]
        if roles[index] == "user" or (index > last_user and roles[index] != "tool"):
            latest_cut = index
            if since_cut >= chat.context // 4:
                cuts, since_cut = [*cuts, index], 0
    if fits(prefix_end):
        return query
    cut = [*cuts, latest_cut][bisect.bisect_left(cuts, True, 1, key=fits)]
    return replace(query, prompts=[kept(cut)])

"""Puts each tool's result beside its own call, since most templates pair the two by position."""

import itertools
import re
from collections import defaultdict, deque
from dataclasses import dataclass

from forerun.chat.templates.repairs import Turn, Turns, joined, kind

_UP_TO_RESULTS = re.compile("[ac]*+(?<=c)(?=t)")


@dataclass
class _Call:
    call: Turn
    made_in: int  # the number of its message
    host: int  # where it goes: to the message before this one
    result: Turn | None = None


def paired(turns: Turns) -> Turns:
    """Each run of results follows one message that has their calls, first and in the same order.

    Where other messages lie between the two, it is the call that moves, so texts keep their order.
    """
    calls, strays = _matched(turns)
    guests, thoughts = defaultdict[int, list[_Call]](list), defaultdict[int, Turns](list)
    kinds, host = "".join(map(kind, turns)), 0
    for call in calls:
        if call.result:
            host = call.host
        else:  # it keeps its place among the others, but must not seem to own the next result
            same_answer = _UP_TO_RESULTS.match(kinds, call.host)
            host = max(same_answer.end() if same_answer else call.host, host)
        guests[host].append(call)
    moved_to = {call.made_in: host for host, own in guests.items() for call in own}
    ordered: Turns = []
    for number, turn in enumerate(turns):
        own = sorted(guests.get(number + 1, ()), key=lambda call: call.result is None)
        if "tool_calls" not in turn:
            ordered += [turn] * (turn["role"] != "tool" or number in strays)
            turn = {"role": "assistant", "content": ""}
        elif not own:
            rest = {name: value for name, value in turn.items() if name != "tool_calls"}
            (ordered if rest["content"] else thoughts[moved_to[number]]).append(rest)
        if own:
            ordered += _with_results(joined([*thoughts[number + 1], turn])[0], own)
    return ordered


def is_in_order(turns: Turns) -> bool:
    """Whether each run of calls is followed by the results of just those, in their order."""
    for run in re.finditer("c+t*|t+", "".join(map(kind, turns))):
        own = turns[run.start() : run.end()]
        ids = [call.get("id") for turn in own for call in turn.get("tool_calls", ())]
        if not all(ids) or ids != [turn.get("tool_call_id") for turn in own if kind(turn) == "t"]:
            return False
    return True


def _matched(turns: Turns) -> tuple[list[_Call], set[int]]:
    """All calls with their results, and the numbers of the results that belong to none."""
    calls: list[_Call] = []
    latest: list[_Call] = []
    by_id: dict[str, deque[_Call]] = {}
    strays = set()
    for is_result, run in itertools.groupby(enumerate(turns), lambda one: one[1]["role"] == "tool"):
        numbered, unknown = list(run), []
        for number, turn in numbered:
            if is_result and (same := by_id.get(turn.get("tool_call_id", ""))):
                _answer(same.popleft() if len(same) > 1 else same[0], turn, numbered[0][0])
            elif is_result:
                unknown.append((number, turn))
            elif "tool_calls" in turn:
                latest = [_Call(call, number, number + 1) for call in turn["tool_calls"]]
                calls += latest
                named = [(str(one.call["id"]), one) for one in latest if one.call.get("id")]
                by_id |= {id: deque() for id, _ in named}  # clients use ids again in later turns
                for id, one in named:
                    by_id[id].append(one)
        for number, turn in unknown:  # they go by name, and then by position
            waiting = [one for one in latest if one.result is None]
            namesakes = [one for one in waiting if one.call["function"]["name"] == turn.get("name")]
            if waiting:
                _answer((namesakes or waiting)[0], turn, numbered[0][0])
            else:
                strays.add(number)
    return calls, strays


def _answer(call: _Call, result: Turn, start_of_run: int) -> None:
    if call.result:
        call.result = joined([call.result, result])[0]
    else:
        call.result, call.host = result, start_of_run


def _with_results(turn: Turn, own: list[_Call]) -> Turns:
    calls = [one.call for one in own]
    # Gemma 4 finds a result's name by its id.
    if len({str(call.get("id") or "") for call in calls}) < len(calls):
        calls = [call | {"id": f"call_{place}"} for place, call in enumerate(calls)]
    results = [
        one.result | ({"tool_call_id": call["id"]} if "id" in call else {})
        for one, call in zip(own, calls, strict=True)
        if one.result
    ]
    return [turn | {"tool_calls": calls}, *results]

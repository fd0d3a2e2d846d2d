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
    made_in: int  # the index of the message that made the call
    destination: int  # the call moves to just before the message with this index
    result: Turn | None = None


def paired(turns: Turns) -> Turns:
    """Reorders turns so that each run of results follows one message with their calls.

    Those calls come first in the message, in the results' order. Where other messages lie between a
    call and its result, the call moves, so texts keep their order.
    """
    calls, orphans = _matched(turns)
    calls_at, reasoning_at = defaultdict[int, list[_Call]](list), defaultdict[int, Turns](list)
    kinds, destination = "".join(map(kind, turns)), 0
    for call in calls:
        if call.result:
            destination = call.destination
        else:  # an unanswered call keeps its order, but must not seem to own the next result
            same_answer = _UP_TO_RESULTS.match(kinds, call.destination)
            destination = max(same_answer.end() if same_answer else call.destination, destination)
        calls_at[destination].append(call)
    moved_to = {call.made_in: destination for destination, own in calls_at.items() for call in own}
    ordered: Turns = []
    for number, turn in enumerate(turns):
        own = sorted(calls_at.get(number + 1, ()), key=lambda call: call.result is None)
        if "tool_calls" not in turn:
            ordered += [turn] * (turn["role"] != "tool" or number in orphans)
            turn = {"role": "assistant", "content": ""}
        elif not own:
            rest = {name: value for name, value in turn.items() if name != "tool_calls"}
            (ordered if rest["content"] else reasoning_at[moved_to[number]]).append(rest)
        if own:
            ordered += _with_results(joined([*reasoning_at[number + 1], turn])[0], own)
    return ordered


def is_in_order(turns: Turns) -> bool:
    """Whether each run of calls is followed by exactly those calls' results, in the same order."""
    for run in re.finditer("c+t*|t+", "".join(map(kind, turns))):
        own = turns[run.start() : run.end()]
        ids = [call.get("id") for turn in own for call in turn.get("tool_calls", ())]
        if not all(ids) or ids != [turn.get("tool_call_id") for turn in own if kind(turn) == "t"]:
            return False
    return True


def _matched(turns: Turns) -> tuple[list[_Call], set[int]]:
    """Returns all calls with their results, and the indices of the results that match no call."""
    calls: list[_Call] = []
    latest: list[_Call] = []
    by_id: dict[str, deque[_Call]] = {}
    orphans = set()
    for is_result, run in itertools.groupby(
        enumerate(turns), lambda pair: pair[1]["role"] == "tool"
    ):
        numbered, unknown = list(run), []
        for number, turn in numbered:
            if is_result and (same := by_id.get(turn.get("tool_call_id", ""))):
                _attach_result(same.popleft() if len(same) > 1 else same[0], turn, numbered[0][0])
            elif is_result:
                unknown.append((number, turn))
            elif "tool_calls" in turn:
                latest = [_Call(call, number, number + 1) for call in turn["tool_calls"]]
                calls += latest
                named = [(str(entry.call["id"]), entry) for entry in latest if entry.call.get("id")]
                by_id |= {id: deque() for id, _ in named}  # clients reuse ids in later turns
                for id, entry in named:
                    by_id[id].append(entry)
        for number, turn in unknown:  # without a known id, match by name and then by position
            waiting = [entry for entry in latest if entry.result is None]
            same_name = [
                entry for entry in waiting if entry.call["function"]["name"] == turn.get("name")
            ]
            if waiting:
                _attach_result((same_name or waiting)[0], turn, numbered[0][0])
            else:
                orphans.add(number)
    return calls, orphans


def _attach_result(call: _Call, result: Turn, start_of_run: int) -> None:
    if call.result:
        call.result = joined([call.result, result])[0]
    else:
        call.result, call.destination = result, start_of_run


def _with_results(turn: Turn, own: list[_Call]) -> Turns:
    calls = [entry.call for entry in own]
    # Gemma 4 finds a result's name by its id.
    if len({str(call.get("id") or "") for call in calls}) < len(calls):
        calls = [call | {"id": f"call_{index}"} for index, call in enumerate(calls)]
    results = [
        entry.result | ({"tool_call_id": call["id"]} if "id" in call else {})
        for entry, call in zip(own, calls, strict=True)
        if entry.result
    ]
    return [turn | {"tool_calls": calls}, *results]

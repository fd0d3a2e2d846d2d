"""Five coding tasks, each a new conversation that reads a file, rewrites it and reports.

It is the one benchmark whose drafters keep what they have seen of earlier answers. To tell whether
a task was carried out, it runs the file that the model wrote.
"""

import argparse
import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from common.harness import Rig
from forerun import Chunk, SamplingParams, Stats
from forerun.bench.comparison import total
from forerun.bench.race import race
from forerun.chat.answers.events import Event, TextDelta, ToolCall
from forerun.chat.grammars.constraint import Constraint
from forerun.chat.query import Choice, Query
from forerun.engine.request import RequestOptions
from speed.agent_tasks import SYSTEM, TASKS, TOOLS, Task

PARAMS = SamplingParams(
    max_tokens=400, temperature=0, chat_template_kwargs={"enable_thinking": False}
)
_MOST_TURNS = 4  # one more than a task needs


def events_of(choice: Choice) -> list[Event]:
    chunks = [chunk for chunk in choice.request.events if isinstance(chunk, Chunk)]
    return [event for chunk in chunks for event in choice.parser.push(chunk)]


def _use(call: ToolCall, files: dict[str, str]) -> str:
    match call.name, json.loads(call.arguments):
        case "read_file", {"path": str(path)}:
            return files.get(path, f"There is no file {path}.")
        case "write_file", {"path": str(path), "content": str(content)}:
            files[path] = content
            return f"Wrote {path}."
    return f"These are not the arguments of {call.name}."


def carry_out(task: Task, answer: Callable[[Query], Sequence[Event]]) -> str:
    """The model must call a tool until it has written a file. Says in words how that went."""
    files, steps = {task.path: task.text}, []
    messages: list[dict[str, Any]] = [
        {"role": "system", "content": SYSTEM},
        {"role": "user", "content": task.request},
    ]
    # The target's prefill is shared, which must not change how much of it a drafter may read.
    options = RequestOptions(ignores_cache_hits=True)
    for _ in range(_MOST_TURNS):
        # Left free, the model reports a change that it has not made, or writes before it reads.
        constraint = Constraint(must_call="write_file" not in steps, parallel_calls=False)
        query = Query(prompts=[messages], params=PARAMS, tools=TOOLS, splits_answer=True)
        events = answer(replace(query, constraint=constraint, options=options))
        calls = [event for event in events if isinstance(event, ToolCall)]
        steps += [call.name for call in calls] or ["report"]
        if not calls:
            break
        text = "".join(event.text for event in events if isinstance(event, TextDelta))
        made = [{"type": "function", "function": vars(call)} for call in calls]
        messages.append({"role": "assistant", "content": text, "tool_calls": made})
        messages += [{"role": "tool", "content": _use(call, files)} for call in calls]
    done = steps[-1] == "report" and task.is_done_by(files[task.path])
    return f"{'carried out' if done else 'NOT carried out'} ({', '.join(steps)})"


class Sides:
    """Engines that give each answer in turns, pass by pass. The first one's goes to the tools."""

    def __init__(self, rig: Rig, draft: Sequence[str]) -> None:
        speculators = {
            "plain": rig.speculator(()),
            "default": rig.speculator(draft),
            "no shared lookup": rig.speculator(draft, shared_lookup=False),
        }
        self._rig = rig
        self._engines = [rig.engine(one, rig.shared) for one in speculators.values()]
        self.runs: dict[str, list[Stats]] = {name: [] for name in speculators}
        self.prefill_seconds, self.identical = 0.0, True

    def answer(self, query: Query) -> list[Event]:
        choices = [self._rig.runtime.chat.prepare(query)[0] for _ in self._engines]
        requests = [choice.request for choice in choices]
        self.prefill_seconds += self._rig.prefill(requests[0].sequence.tokens)
        race(list(zip(self._engines, requests, strict=True)), remembers=True)
        self.identical &= all(r.sequence.tokens == requests[0].sequence.tokens for r in requests)
        for runs, request in zip(self.runs.values(), requests, strict=True):
            runs.append(request.stats)
        return events_of(choices[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--precision", default="q8")
    parser.add_argument("--draft", nargs="+", default=["auto"])
    options = parser.parse_args()

    rig = Rig(options.model, precision=options.precision, draft=options.draft)
    sides = Sides(rig, options.draft)
    for task in TASKS:
        first = len(sides.runs["plain"])
        outcome = carry_out(task, sides.answer)
        plain, *others = (total(runs[first:]) for runs in sides.runs.values())
        speedups = " and ".join(f"{plain.decode_seconds / o.decode_seconds:.2f}" for o in others)
        print(f"{task.path}: {outcome}, {plain.completion_tokens} tokens, {speedups}", flush=True)

    totals = {name: total(runs) for name, runs in sides.runs.items()}
    labels = ", ".join(rig.runtime.drafters.labels(rig.runtime.drafters.specs))
    print(f"{rig.target.description}, {labels}, identical: {sides.identical}")
    print(f"{'':16}  tokens/s  speed-up  tokens a pass  whole time, with prompts")
    for name, run in totals.items():
        speedup = totals["plain"].decode_seconds / run.decode_seconds
        whole = sides.prefill_seconds + run.prefill_seconds + run.decode_seconds
        print(
            f"{name:16}  {run.tokens_per_second:8.1f}  {speedup:8.2f}  "
            f"{run.tokens_per_pass:13.2f}  {whole:8.0f} s"
        )
    gain = totals["no shared lookup"].decode_seconds / totals["default"].decode_seconds
    print(f"lookup across requests adds {gain - 1:.1%}")

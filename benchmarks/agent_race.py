"""The whole time of agent.py's tasks, prompts included, on Forerun and on llama.cpp.

Forerun carries the tasks out. After each of its answers, llama.cpp gets the same prompt and the
answer's first tokens, which commit it to the same step, and makes as many tokens. Both keep
their prefixes from one request to the next.
"""

import argparse
import contextlib
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import llama_cpp
from agent import carry_out, events_of
from agent_tasks import TASKS
from forerun import Stats
from forerun.bench.comparison import total
from forerun.bench.race import race
from forerun.chat.answers.events import Event
from forerun.chat.query import Query
from forerun.engine.request import RequestOptions
from harness import Rig

_GIVEN_TOKENS = 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a GGUF file")
    parser.add_argument("--llama", default="", help="what comes before `llama-server`")
    parser.add_argument("--flags", action="append", help="of one llama-server; may be repeated")
    options = parser.parse_args()

    rig = Rig(options.model)
    engine = rig.runtime.engine()
    runs: dict[str, list[Stats]] = defaultdict(list)
    with contextlib.ExitStack() as stack:
        peers = {
            f"llama.cpp {flags}": stack.enter_context(
                llama_cpp.server(options.llama, options.model, flags, caches=True)
            )
            for flags in options.flags or [""]
        }

        def answer(query: Query) -> list[Event]:
            [choice] = rig.runtime.chat.prepare(replace(query, options=RequestOptions()))
            race([(engine, choice.request)], remembers=True)
            runs["forerun"].append(choice.request.stats)
            tokens = choice.request.sequence.tokens
            given = min(choice.request.sequence.prompt_length + _GIVEN_TOKENS, len(tokens) - 1)
            for name, complete in peers.items():
                runs[name].append(complete(tokens[:given], len(tokens) - given))
            return events_of(choice)

        for task in TASKS:
            print(f"{task.path}: {carry_out(task, answer)}", flush=True)

    print("tokens  prompts  decoding   whole")
    for name, stats in runs.items():
        run = total(stats)
        seconds = run.prefill_seconds, run.decode_seconds, run.prefill_seconds + run.decode_seconds
        print(f"{run.completion_tokens:6}", *(f"{one:6.0f} s" for one in seconds), name)


if __name__ == "__main__":
    main()

"""This Forerun beside another install of it. They take turns token by token, in two processes.

The other is named by its Python, such as `old/.venv/bin/python`. Only the public API is used.
It needs a FORERUN_CACHE of its own, which a script that stands in for that Python can set.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any


def serve(options: dict[str, Any]) -> None:
    """Times each line of input: a new request, null for its next token, or "rest" for all."""
    from forerun import LLM, SamplingParams

    llm = LLM(**options)
    chunks: Iterator[Any] = iter(())
    for line in sys.stdin:
        started = time.perf_counter()
        if isinstance(request := json.loads(line), dict):
            chunks = llm.stream(request["prompt"], SamplingParams(**request["params"]))
        going = (list(chunks)[-1] if request == "rest" else next(chunks)).completion is None
        print(json.dumps([time.perf_counter() - started, going]), flush=True)


class Side:
    def __init__(self, python: str, options: dict[str, Any]) -> None:
        command = [python, "-P", __file__, json.dumps(options)]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
        self.prompt_seconds = self.decode_seconds = 0.0
        self.tokens, self.going = 0, False

    def send(self, request: dict[str, Any] | str | None) -> None:
        assert self.process.stdin
        print(json.dumps(request), file=self.process.stdin, flush=True)

    def advance(self, request: dict[str, Any] | None = None) -> None:
        assert self.process.stdout
        self.send(request)
        seconds, self.going = json.loads(self.process.stdout.readline())
        if request:
            self.prompt_seconds += seconds
        else:
            self.decode_seconds += seconds
            self.tokens += 1
        time.sleep(0.002)  # until its threads have stopped spinning


def main() -> None:
    from common.prompts import news_of, prompts_of

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", help="as for `speculation`")
    parser.add_argument("python", help="that of the other install")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--draft", default="auto")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--tokens", type=int, default=80)
    parser.add_argument("--per-task", type=int, default=4)
    parser.add_argument("--context", type=int, default=0, help="tokens of news before each prompt")
    options = parser.parse_args()

    common = {"model": options.model, "precision": options.precision, "draft": options.draft}
    ours, theirs = Side(sys.executable, common), Side(options.python, common)
    news = news_of(options.questions, options.context)
    for side in (ours, theirs):  # loading is not timed
        side.advance({"prompt": [100], "params": {"max_tokens": 1}})
        side.prompt_seconds = 0
    for seed, (_, text) in enumerate(prompts_of(options.questions, options.per_task)):
        prompt = [{"role": "system", "content": news}] * bool(news)
        prompt.append({"role": "user", "content": text})
        params = {"max_tokens": options.tokens, "temperature": options.temperature, "seed": seed}
        for side in (ours, theirs)[:: -1 if seed % 2 else 1]:
            side.advance({"prompt": prompt, "params": params})
        while going := [side for side in (ours, theirs) if side.going]:
            for side in going:
                side.advance()
    for side in (ours, theirs):
        side.process.communicate()
    new, old = (side.tokens / side.decode_seconds for side in (ours, theirs))
    print(f"decoding: {new:.1f} over {old:.1f} tokens/s, {new / old:.2f}")
    # Answers part at near ties, so both are charged for the same number of tokens.
    tokens = (ours.tokens + theirs.tokens) / 2
    new, old = ours.prompt_seconds + tokens / new, theirs.prompt_seconds + tokens / old
    print(f"prompts: {theirs.prompt_seconds / ours.prompt_seconds:.2f}")
    print(f"whole requests: {new:.1f} s against {old:.1f}, {old / new:.2f}")


if __name__ == "__main__":
    serve(json.loads(sys.argv[1]))

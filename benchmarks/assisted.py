"""The PyTorch backend beside transformers' assisted generation: same pair, precision and device."""

import argparse
import time
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from forerun import LLM, SamplingParams
from forerun.prompts import in_turn, read_prompts
from forerun.settings import DEFAULT_MODEL
from forerun.siblings import SIBLINGS
from harness import Rig

# Its default, and the settings that suit a draft step which is dear or a pass which is.
ASSISTANCE: dict[str, dict[str, Any]] = {
    "assisted, default": {},
    "assisted, 2 tokens": {"num_assistant_tokens": 2, "assistant_confidence_threshold": 0.0},
    "assisted, while 70% sure": {"assistant_confidence_threshold": 0.7},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--draft", default=SIBLINGS[0].chat)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--limit", type=int, default=4)
    options = parser.parse_args()

    llm = LLM(
        options.model,
        draft=[options.draft, "lookup"],
        backend="torch",
        precision="fp32",
        device=options.device,
    )
    factory: Any = transformers.AutoModelForCausalLM

    def load(name: str) -> Any:
        return factory.from_pretrained(name, dtype=torch.float32).to(options.device)

    def theirs(assistant: Any, prompt: list[int], tokens: int) -> list[int]:
        ids = torch.tensor([prompt], device=options.device)
        made = target.generate(
            ids, assistant_model=assistant, do_sample=False, max_new_tokens=tokens
        )
        return list(made[0, len(prompt) :].tolist())

    def ours(prompt: list[int], tokens: int) -> list[int]:
        llm._assembly.forget_prefixes()
        return llm.generate(prompt, SamplingParams(max_tokens=tokens)).token_ids

    target = load(options.model)
    sides: dict[str, Any] = {"Forerun": ours, "transformers, plain": partial(theirs, None)}
    for name, settings in ASSISTANCE.items():
        assistant = load(options.draft)
        assistant.generation_config.update(**settings)
        sides[name] = partial(theirs, assistant)

    seconds: dict[str, float] = defaultdict(float)
    counts: Counter[str] = Counter()
    answers: list[set[tuple[int, ...]]] = []
    for run in sides.values():
        run([1, 2, 3], 2)
    for entry in in_turn(read_prompts(options.prompts))[: options.limit]:
        answers.append(set())
        for name, run in sides.items():
            started = time.perf_counter()
            answer = run(Rig(llm).encode(str(entry.prompt)), options.tokens)
            seconds[name] += time.perf_counter() - started
            counts[name] += len(answer)
            answers[-1].add(tuple(answer))
    print(f"{llm.backend}; identical tokens: {all(len(one) == 1 for one in answers)}")
    speeds = {name: counts[name] / seconds[name] for name in sides}
    for name, speed in speeds.items():
        print(f"{name:26} {speed:6.2f} tokens/s; Forerun {speeds['Forerun'] / speed:.2f} times")


if __name__ == "__main__":
    main()

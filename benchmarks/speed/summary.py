"""The main table: prefill, plain decoding and speculation, for each model and precision."""

import argparse
import gc
from collections.abc import Iterator, Sequence
from pathlib import Path

from common.harness import Rig
from common.prompts import EDITS, spec_bench
from forerun import SamplingParams, Stats
from forerun.bench.comparison import total
from forerun.config import DEFAULT_MODEL

MODELS = (
    f"{DEFAULT_MODEL}=q8",
    f"{DEFAULT_MODEL}=q4",
    "HuggingFaceTB/SmolLM3-3B=q8",
    "ibm-granite/granite-3.1-1b-a400m-instruct=q8",
)
HEADER = "Model", "Prompt/s", "Plain/s", "Speculating/s", "Gain", "Whole request", "Gain on edits"


def plain_and_speculating(
    rig: Rig, prompts: Sequence[tuple[str, str]], tokens: int
) -> tuple[Stats, Stats]:
    speculators = [rig.speculator(()), rig.speculator("auto")]
    params = SamplingParams(max_tokens=tokens, temperature=0)
    runs = [rig.race(speculators, rig.encode(text), params, False) for _, text in prompts]
    if any(plain.sequence.tokens != fast.sequence.tokens for plain, fast in runs):
        raise SystemExit("speculation changed an answer, which is a bug; please report it")
    return total([run[0].stats for run in runs]), total([run[1].stats for run in runs])


def cells(rig: Rig, options: argparse.Namespace) -> Iterator[str]:
    prompts = spec_bench(options.questions, options.per_task)
    plain, fast = plain_and_speculating(rig, prompts, options.tokens)
    yield f"{plain.prompt_tokens / plain.prefill_seconds:.0f}"
    yield f"{plain.tokens_per_second:.1f}"
    yield f"{fast.tokens_per_second:.1f}"
    yield f"{fast.tokens_per_second / plain.tokens_per_second:.2f}"
    slow, quick = (side.prefill_seconds + side.decode_seconds for side in (plain, fast))
    yield f"{slow / quick:.2f}"
    plain, fast = plain_and_speculating(rig, EDITS[::2], options.tokens)
    yield f"{fast.tokens_per_second / plain.tokens_per_second:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="Spec-Bench's question.jsonl")
    parser.add_argument("models", nargs="*", default=MODELS, help="each MODEL[=PRECISION]")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--per-task", type=int, default=1)
    options = parser.parse_args()

    print("|", " | ".join(HEADER), "|\n" + "|---" * len(HEADER) + "|")
    for entry in options.models:
        model, _, precision = entry.partition("=")
        row = list(cells(Rig(model, precision=precision or "auto"), options))
        print(f"| {Path(model).name} {precision} |", " | ".join(row), "|", flush=True)
        gc.collect()

"""Checks exactness on a GPU, and then measures it, on random weights of Llama 3 8B's shape.

It needs no network, about 35 GB of GPU memory, and 2 GB of disk.
"""

import argparse
import logging
import random
import statistics
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from common.gpu_models import (
    FULL_SIZE,
    TINY,
    RandomLoader,
    script_acceptance,
    write_head,
    write_target,
)
from forerun import Completion, SamplingParams
from forerun.backends.pytorch.devices import synchronize
from forerun.bench.comparison import total
from forerun.bench.probes import pass_seconds
from forerun.bench.race import TimedEngine, interleave
from forerun.config import LOOKUP, parse_config
from forerun.engine.blocking_driver import BlockingDriver
from forerun.engine.engine import Engine
from forerun.runtime.model import Model
from forerun.runtime.runtime import Runtime

ACCEPTANCE = 0.8


class Scale(NamedTuple):
    prompt: int  # tokens
    answer: int
    repeats: int
    clients: Sequence[int]
    contexts: Sequence[int]  # before the passes that are timed
    probe_bytes: int


FULL = Scale(128, 128, 8, (1, 2, 4, 8, 16, 32, 64, 128), (256, 4000), 4 << 30)
SMALLEST = Scale(2, 4, 1, (2,), (2,), 1 << 16)


class Bench:
    def __init__(self, folder: Path, tiny: bool) -> None:
        shape, self.scale = (TINY, SMALLEST) if tiny else (FULL_SIZE, FULL)
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        torch.manual_seed(0)
        write_target(folder / "target", shape)
        write_head(folder / "head", shape, self.device.type)
        config = parse_config(
            folder / "target",
            draft=["lookup", folder / "head"],
            backend="torch",
            memory="1MB" if tiny else "32GB",
        )
        self.loader = RandomLoader(Model.open(config.model), "auto", None, config.threads)
        self.runtime = Runtime(self.loader, config)
        self.target, self._head = self.runtime.target, config.drafters[1:]
        if not self.target.exact:
            raise SystemExit("the Triton kernels are not in use, so there is nothing to measure")
        self.runtime.warm_up()
        self._luck = random.Random(0)
        self.params = SamplingParams(max_tokens=self.scale.answer, ignore_eos=True)

    def prompts(self, count: int) -> list[list[int]]:
        tokens = range(self.target.vocabulary)
        return [self._luck.choices(tokens, k=self.scale.prompt) for _ in range(count)]

    def answers(
        self, engine: Engine, prompts: Sequence[list[int]], params: SamplingParams
    ) -> list[Completion]:
        self.runtime.forget_prefixes()
        chunks = BlockingDriver(engine).run([self.runtime.chat.request(p, params) for p in prompts])
        return [chunk.completion for chunk in chunks if chunk.completion]

    def simulated(self, prompts: Sequence[list[int]], answers: Sequence[Completion]) -> Engine:
        engine = self.runtime.engine(self._head)
        truth = {tuple(p): one.token_ids for p, one in zip(prompts, answers, strict=True)}
        script_acceptance(engine.speculator, truth, ACCEPTANCE)
        return engine

    def race(self, count: int, clients: int) -> dict[str, TimedEngine]:
        """Plain decoding and each drafter, in turns. Their tokens must agree."""
        prompts, runtime = self.prompts(count), self.runtime
        engines = {
            "plain": runtime.engine(()),
            "simulated head": self.simulated(
                prompts, self.answers(runtime.engine(()), prompts, self.params)
            ),
            "useless head": runtime.engine(self._head),
            "lookup": runtime.engine((LOOKUP,)),
        }
        runtime.forget_prefixes()
        sides = {
            name: TimedEngine(
                engine, [runtime.chat.request(p, self.params) for p in prompts], clients
            )
            for name, engine in engines.items()
        }
        interleave(list(sides.values()))
        plain, *others = ([one.sequence.tokens for one in side.requests] for side in sides.values())
        if any(tokens != plain for tokens in others):
            raise SystemExit(f"speculation changed a text, with {clients} clients")
        return sides


def check_exactness(bench: Bench) -> None:
    greedy = replace(bench.params, max_tokens=bench.scale.answer // 2 + 2, logprobs=3)
    sampled = replace(greedy, temperature=0.8, top_p=0.9, repetition_penalty=1.1, seed=1)
    prompts, plain = bench.prompts(bench.scale.clients[-1] // 4 + 2), bench.runtime.engine(())
    for name, params in (("greedy", greedy), ("sampled", sampled)):
        batch = bench.answers(plain, prompts, params)
        ways = {
            "alone": bench.answers(plain, prompts[:1], params),
            "with a head": bench.answers(bench.simulated(prompts, batch), prompts[:2], params),
        }
        for way, answers in ways.items():
            if [one.logprobs for one in answers] != [one.logprobs for one in batch[: len(answers)]]:
                raise SystemExit(f"{name} logprobs {way} differ from those in a plain batch")
        accepted = sum(one.stats.accepted_tokens for one in ways["with a head"])
        print(f"exact, {name}: alone, in a batch, and with {accepted} accepted guesses")


def bandwidth(bench: Bench) -> float:
    """The better of a sum and a copy, which counts as read and written."""
    values = torch.rand(bench.scale.probe_bytes // 4, device=bench.device)
    other, speeds = torch.empty_like(values), []
    for copies in (False, True) * 5:
        synchronize(bench.device)
        started = time.perf_counter()
        _ = other.copy_(values) if copies else values.sum()
        synchronize(bench.device)
        speeds.append((1 + copies) * values.nbytes / (time.perf_counter() - started))
    return max(speeds)


def transformers_speed(bench: Bench) -> float:
    """Of `generate` on the same weights, with SDPA, after the first token."""
    network, [prompt] = bench.loader.network, bench.prompts(1)
    ids = torch.tensor([prompt], device=bench.device)

    def seconds(count: int) -> float:
        started = time.perf_counter()
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        network.generate(ids, do_sample=False, pad_token_id=0, **lengths).tolist()
        return time.perf_counter() - started

    network.set_attn_implementation("sdpa")
    seconds(2)
    return (bench.scale.answer - 1) / (seconds(bench.scale.answer) - seconds(1))


def one_stream(bench: Bench) -> None:
    sides = bench.race(bench.scale.repeats, clients=1)
    plain, head, *_ = (total(one.stats for one in side.requests) for side in sides.values())
    speed, peak = plain.tokens_per_second, bandwidth(bench)
    streamed = speed * bench.target.bytes_per_pass
    peer = statistics.median(transformers_speed(bench) for _ in range(min(bench.scale.repeats, 3)))
    print(f"plain decoding: {speed:.1f} tokens/s")
    print(f"  {streamed / 1e9:.0f} GB/s, {streamed / peak:.0%} of the {peak / 1e9:.0f} measured")
    print(f"  {speed / peer:.2f} times transformers' generate, at {peer:.1f} tokens/s")
    print(
        f"a head at a SIMULATED acceptance of {ACCEPTANCE}: {head.tokens_per_second / speed:.2f} "
        f"times plain decoding, {head.tokens_per_pass:.2f} tokens a pass"
    )


def passes(bench: Bench) -> None:
    for context in bench.scale.contexts:
        sizes = [1, 16] if bench.scale is SMALLEST else [1, 16, 32, 64, 128, 512]
        costs = pass_seconds(bench.target, sizes, context, 2 * bench.scale.repeats - 1)
        ratios = ", ".join(f"{rows} rows {costs[rows] / costs[1]:.2f}" for rows in sizes[1:])
        print(f"a pass after {context} tokens: one row {costs[1] * 1000:.2f} ms; {ratios}")


def under_load(bench: Bench) -> None:
    print("whole requests, prefill included, over plain decoding:")
    for clients in bench.scale.clients:
        sides = bench.race(max(clients, bench.scale.repeats // 2), clients)
        plain = sides.pop("plain")
        speed = len(plain.requests) * bench.scale.answer / plain.seconds
        ratios = ", ".join(
            f"{name} {plain.seconds / one.seconds:.3f}" for name, one in sides.items()
        )
        print(f"  {clients:3} clients, {speed:5.0f} tokens/s plain: {ratios}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only to see that it runs")
    tiny = parser.parse_args().tiny
    if not tiny and not torch.cuda.is_available():
        raise SystemExit("PyTorch sees no CUDA GPU; install a build for yours")
    logging.basicConfig(format="%(message)s")
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), tiny)
    name = torch.cuda.get_device_name() if bench.device.type == "cuda" else "no GPU"
    print(f"{name}, {bench.target.description}, loaded in {time.perf_counter() - started:.0f} s")
    for part in (check_exactness, one_stream, passes, under_load):
        part(bench)
    print(f"done in {time.perf_counter() - started:.0f} s")


if __name__ == "__main__":
    main()

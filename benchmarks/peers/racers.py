"""A side is an engine and its settings, in one argument.

`forerun draft=none` takes LLM's arguments, and `llama.cpp -fa off` takes llama-server's flags.
`openvino` and `transformers` take fields of their generation configs, and `draft=MODEL`. OpenVINO's
properties are in capitals, and transformers' `precision` is fp32, bf16 or q8.
"""

import ast
import contextlib
import shlex
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from common.harness import Rig
from forerun import SamplingParams, Stats
from peers import llama_cpp

Complete: TypeAlias = Callable[[list[int], int], Stats]


@contextlib.contextmanager
def start(side: str, model: str, llama: str) -> Iterator[Complete]:
    engine, _, rest = side.partition(" ")
    if engine == "llama.cpp":
        with llama_cpp.server(llama, Path(model), rest) as complete:
            yield complete
        return
    engines = {"forerun": _forerun, "openvino": _openvino, "transformers": _transformers}
    if engine not in engines:
        raise SystemExit(f"a side starts with llama.cpp, {', '.join(engines)}, not {engine}")
    settings = dict(setting.split("=", 1) for setting in shlex.split(rest))
    yield engines[engine](model, {name: _value(text) for name, text in settings.items()})


def _value(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def _forerun(model: str, settings: dict[str, Any]) -> Complete:
    rig = Rig(model, **settings)

    def complete(prompt: list[int], tokens: int) -> Stats:
        rig.runtime.forget_prefixes()
        return rig.generate([prompt], SamplingParams(max_tokens=tokens, temperature=0))[0].stats

    return complete


def _openvino(model: str, settings: dict[str, Any]) -> Complete:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # so it reports to nobody
    openvino, genai = import_module("openvino"), import_module("openvino_genai")
    properties = {name: settings.pop(name) for name in list(settings) if name.isupper()}
    if "ATTENTION_BACKEND" not in properties:
        properties["scheduler_config"] = scheduler = genai.SchedulerConfig()
        scheduler.enable_prefix_caching, scheduler.max_num_batched_tokens = False, 2048
    if "max_ngram_size" in settings:
        properties["prompt_lookup"] = True
    if draft := settings.pop("draft", None):
        with tempfile.TemporaryDirectory() as folder:  # a drafter must be in its own format
            (link := Path(folder, "draft.gguf")).symlink_to(Path(draft).resolve())
            genai.LLMPipeline(link, "CPU", enable_save_ov_model=True)
            properties["draft_model"] = genai.draft_model(folder, "CPU")
    pipeline = genai.LLMPipeline(model, "CPU", **properties)

    def complete(prompt: list[int], tokens: int) -> Stats:
        config = genai.GenerationConfig(max_new_tokens=tokens, ignore_eos=True, **settings)
        started = time.perf_counter()
        result = pipeline.generate(openvino.Tensor(np.array([prompt], np.int64)), config)
        first = result.perf_metrics.get_ttft().mean / 1000
        return _timed(prompt, len(result.tokens[0]), first, time.perf_counter() - started)

    return complete


def _network(name: str, precision: str) -> Any:
    torch, factory = import_module("torch"), import_module("transformers").AutoModelForCausalLM
    network = factory.from_pretrained(
        name, dtype=torch.float32 if precision == "fp32" else torch.bfloat16
    )
    if precision == "q8":
        torchao = import_module("torchao.quantization")
        torchao.quantize_(network, torchao.Int8WeightOnlyConfig())
    return network


_shared_network = cache(_network)


def _transformers(model: str, settings: dict[str, Any]) -> Complete:
    torch, precision = import_module("torch"), settings.pop("precision", "fp32")
    target = _shared_network(model, precision)
    if draft := settings.pop("draft", None):
        assistant = _network(draft, precision)
        assistant.generation_config.update(**settings)
        settings = {"assistant_model": assistant}

    def complete(prompt: list[int], tokens: int) -> Stats:
        times = [time.perf_counter()]  # then of the prompt's echo, and of each round
        streamer = SimpleNamespace(
            put=lambda _: times.append(time.perf_counter()), end=lambda: None
        )
        made = target.generate(
            torch.tensor([prompt]),
            do_sample=False,
            max_new_tokens=tokens,
            streamer=streamer,
            **settings,
        )
        return _timed(
            prompt, made.shape[1] - len(prompt), times[2] - times[0], times[-1] - times[0]
        )

    return complete


def _timed(prompt: list[int], tokens: int, first: float, last: float) -> Stats:
    return Stats(
        prompt_tokens=len(prompt),
        completion_tokens=tokens,
        prefill_seconds=first,
        decode_seconds=last - first,
    )

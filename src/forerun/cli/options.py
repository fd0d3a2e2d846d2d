"""Groups of options that several commands share."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from forerun.config import DEFAULT_MODEL, EngineConfig, parse_config
from forerun.sampling.params import SamplingParams
from forerun.utils.checks import refuse
from forerun.utils.files import parse_json, read_text


def _in_panel(panel: str) -> Callable[..., Any]:
    def option(metavar: str | None, help: str, *names: str) -> Any:
        return typer.Option(*names, metavar=metavar, help=help, rich_help_panel=panel)

    return option


_model, _drafting, _sampling = map(_in_panel, ("Model", "Drafting", "Sampling"))


ModelList = Annotated[
    list[str] | None,
    _model("ID|FOLDER|GGUF", "Repeatable. Default: all that have been pulled.", "--model", "-m"),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
DiskCacheOption = Annotated[
    str,
    _model("auto|off|SIZE", "Keep long prompts on disk for later runs. auto is up to 10GB."),
]
PromptFile = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help="JSON Lines, chat messages, CSV, or one prompt a line. Default: built-in ones.",
    ),
]


@dataclass(frozen=True)
class _ModelName:
    model: Annotated[
        str,
        _model(
            "ID|FOLDER|GGUF",
            "A hub id or link, REPO:QUANT, a folder or a GGUF file.",
            "--model",
            "-m",
        ),
    ] = DEFAULT_MODEL


@dataclass(frozen=True)
class EngineOptions:
    precision: Annotated[
        str, _model("auto|q8|q4|bf16", "Weight format; on PyTorch bf16, fp16 or fp32.")
    ] = "auto"
    kv_precision: Annotated[str, _model("auto|q8", "q8 nearly halves the KV cache.")] = "auto"
    context: Annotated[int | None, _model("N", "Most tokens of prompt and answer.")] = None
    threads: Annotated[int | None, _model("N", "Default: the physical cores.")] = None
    memory: Annotated[str | None, _model("SIZE", "Limit on weights and KV, such as 4GB.")] = None
    prefix_cache: Annotated[
        str | None, _model("SIZE", "Limit on earlier requests' KV. Default: what is free.")
    ] = None
    backend: Annotated[str, _model("auto|native|torch", "auto is PyTorch if it sees a GPU.")] = (
        "auto"
    )
    device: Annotated[str | None, _model("D", "For PyTorch: cpu, mps, cuda or cuda:N.")] = None
    draft_device: Annotated[str | None, _drafting("D", "Default: the model's device.")] = None
    draft: Annotated[
        list[str] | None,
        _drafting(
            "auto|none|lookup|self|mtp|MODEL|HEAD", "What guesses. Repeatable; the default is auto."
        ),
    ] = None
    draft_tokens: Annotated[str, _drafting("auto|K", "K fixes a chain of K every round.")] = "auto"
    shared_lookup: Annotated[
        bool,
        _drafting(None, "Look up in earlier answers too.", "--shared-lookup/--no-shared-lookup"),
    ] = True
    verify: Annotated[
        str, _drafting("coupled|rejection", "The same tokens, or only the same distribution.")
    ] = "coupled"

    def config(self, disk_cache: str = "off") -> EngineConfig:
        arguments: dict[str, Any] = dataclasses.asdict(self) | {"draft": self.draft or "auto"}
        if self.draft_tokens != "auto":
            try:
                arguments["draft_tokens"] = int(self.draft_tokens)
            except ValueError:
                raise refuse("draft_tokens", "auto or a whole number", self.draft_tokens) from None
        return parse_config(**arguments, disk_cache=disk_cache)


@dataclass(frozen=True)
class ModelOptions(EngineOptions, _ModelName):
    """The options of a command that runs one model."""


@dataclass(frozen=True)
class SamplingDefaults:
    """The sampling options that `serve` takes too, as defaults for its requests."""

    max_tokens: Annotated[int | None, _sampling("N", "End the answer after N tokens.")] = None
    temperature: Annotated[
        float | None, _sampling("T", "0 is greedy. Default: the model's own, or 0.")
    ] = None
    top_k: Annotated[int | None, _sampling("K", "Keep the K likeliest tokens; 0 is all.")] = None
    top_p: Annotated[float | None, _sampling("P", "Keep the likeliest that add up to P.")] = None
    min_p: Annotated[float | None, _sampling("P", "Drop those under P times the best.")] = None
    repetition_penalty: Annotated[
        float | None, _sampling("X", "Above 1 discourages tokens of the prompt and answer.")
    ] = None
    frequency_penalty: Annotated[
        float | None, _sampling("X", "Subtracted for each use in the answer.")
    ] = None
    presence_penalty: Annotated[
        float | None, _sampling("X", "Subtracted once from tokens in the answer.")
    ] = None
    chat_template_kwargs: Annotated[
        str, _sampling("JSON", 'For the template, such as {"enable_thinking": false}.')
    ] = "{}"
    thinking: Annotated[
        bool | None,
        _sampling(None, "Whether a model that can think does.", "--thinking/--no-thinking"),
    ] = None
    thinking_budget: Annotated[int | None, _sampling("N", "Close a thought after N tokens.")] = None

    def params(self, **others: Any) -> SamplingParams:
        values = dataclasses.asdict(self) | others
        variables = parse_json(self.chat_template_kwargs, "--chat-template-kwargs")
        if (thinking := values.pop("thinking")) is not None and isinstance(variables, dict | None):
            variables = (variables or {}) | {"enable_thinking": thinking}
        return SamplingParams(**values | {"chat_template_kwargs": variables})


@dataclass(frozen=True)
class SamplingOptions(SamplingDefaults):
    logit_bias: Annotated[
        list[str] | None, _sampling("ID=X", "Add X to a token's logit. Repeatable.")
    ] = None
    seed: Annotated[int | None, _sampling("N", "Default: a random one.")] = None
    stop: Annotated[list[str] | None, _sampling("TEXT", "End before this. Repeatable.")] = None
    ignore_eos: Annotated[bool, _sampling(None, "Go on past end tokens.", "--ignore-eos")] = False

    def params(self, **others: Any) -> SamplingParams:
        bias = dict(map(_bias_entry, self.logit_bias or ()))
        return super().params(**{"logit_bias": bias} | others)


def inline_or_file(given: str) -> str:
    """Returns `given` if it is inline JSON or a template (has a brace), or else reads the file."""
    is_inline = "{" in given and not os.path.isfile(given)
    return given if is_inline else read_text(Path(given))


def _bias_entry(text: str) -> tuple[int, float]:
    token, _, value = text.partition("=")
    try:
        return int(token), float(value)
    except ValueError:
        raise refuse("logit_bias", "ID=NUMBER, such as 198=-5", text) from None


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Expands each dataclass parameter into Typer options, and rebuilds it for the command."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: p.annotation for name, p in own.items() if dataclasses.is_dataclass(p.annotation)
    }
    flat = [parameter for name, parameter in own.items() if name not in groups]
    for group in groups.values():
        flat += inspect.signature(group).parameters.values()

    @functools.wraps(command)
    def run(**values: Any) -> None:
        grouped = {
            name: group(**{f.name: values.pop(f.name) for f in dataclasses.fields(group)})
            for name, group in groups.items()
        }
        command(**grouped, **values)

    run.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return run

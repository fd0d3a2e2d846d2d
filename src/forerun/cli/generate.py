"""`forerun generate`."""

import dataclasses
import io
import json
import sys
from typing import Annotated, Any

import typer

from forerun.cli.options import ModelOptions, SamplingOptions, with_groups
from forerun.cli.terminal import show
from forerun.engine.results import Completion, Stats
from forerun.errors import InputError
from forerun.files import read_stream

_MAX_PROMPT_BYTES = 16 << 20


@with_groups
def generate(
    model: ModelOptions,
    sampling: SamplingOptions,
    prompt: Annotated[
        str | None, typer.Argument(metavar="PROMPT", help="The prompt, or - for standard input.")
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system prompt.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Skip the chat template.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    logprobs: Annotated[
        int | None, typer.Option(metavar="N", help="With --json: logprobs and N alternatives.")
    ] = None,
) -> None:
    """Stream an answer, then one line of statistics on stderr."""
    if raw and system is not None:
        raise InputError("--system needs the chat template; leave out one of --system and --raw")
    if logprobs is not None and not as_json:
        raise InputError("--logprobs are printed only as JSON; add --json")
    params = sampling.params(logprobs=logprobs)
    text = _prompt_text(prompt, raw)
    messages = [{"role": "system", "content": system or ""}, {"role": "user", "content": text}]

    for chunk in model.load().stream(text if system is None else messages, params, raw=raw):
        if not as_json:
            show(chunk.text)
        if completion := chunk.completion:
            show(json.dumps(_as_json(completion)) + "\n" if as_json else "\n")
            print(_statistics(completion.stats), file=sys.stderr)


def _prompt_text(prompt: str | None, raw: bool) -> str:
    if prompt == "-" or (prompt is None and sys.stdin and not sys.stdin.isatty()):
        stream = sys.stdin.buffer if sys.stdin else io.BytesIO()
        prompt = read_stream(stream, "standard input", _MAX_PROMPT_BYTES)
        if not raw:
            prompt = prompt.strip("\n")
    if not prompt:
        raise InputError('the prompt is empty; try: forerun generate "Name five rivers."')
    return prompt


def _as_json(completion: Completion) -> dict[str, Any]:
    return {k: v for k, v in dataclasses.asdict(completion).items() if v is not None}


def _statistics(stats: Stats) -> str:
    accepted = (
        f"acceptance {stats.acceptance:.0%} ({stats.accepted_tokens}/{stats.drafted_tokens})"
        if stats.drafted_tokens
        else "nothing drafted"
    )
    return (
        f"{stats.completion_tokens} tokens, {stats.tokens_per_second:.1f} tokens/s, {accepted}, "
        f"{stats.tokens_per_pass:.2f} tokens a pass, "
        f"prompt of {stats.prompt_tokens} in {stats.prefill_seconds:.2f} s"
    )

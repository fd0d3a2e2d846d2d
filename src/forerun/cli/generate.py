"""`forerun generate`."""

import contextlib
import io
import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any, TextIO

import typer

from forerun.cli import answer_file, answers
from forerun.cli.answer_printer import AnswerPrinter
from forerun.cli.answer_table import AnswerTable, is_table
from forerun.cli.explain import Explanation, as_records
from forerun.cli.options import (
    AsJson,
    DiskCacheOption,
    ModelOptions,
    SamplingOptions,
    inline_or_file,
    with_groups,
)
from forerun.cli.statistics import statistics_line
from forerun.errors import GenerationError, InputError
from forerun.prompt_files.prompt_entries import read_prompts
from forerun.prompt_files.prompt_templates import filled_prompts
from forerun.runtime.runtime import load_runtime
from forerun.system.standard_streams import has_input
from forerun.utils.checks import refuse
from forerun.utils.files import parse_json, read_stream, read_text
from forerun.utils.progress import say

_MAX_PROMPT_BYTES = 16 << 20
_PIPE_SECONDS = 3  # how long to wait for piped text, if a prompt is given too


@with_groups
def generate(
    model: ModelOptions,
    sampling: SamplingOptions,
    prompt: Annotated[
        str | None,
        typer.Argument(
            metavar="PROMPT",
            help="Or - for standard input. With --input, {COLUMN} takes a row's cell.",
        ),
    ] = None,
    input_file: Annotated[
        Path | None,
        typer.Option("--input", metavar="FILE", help="Many prompts: JSON, CSV, or one a line."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Their answers, as .jsonl or .csv. Run again to go on after a stop.",
        ),
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system prompt.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Skip the chat template.")] = False,
    as_json: AsJson = False,
    explain: Annotated[
        bool,
        typer.Option("--explain", help="Show where each token came from, and what was refused."),
    ] = False,
    prediction: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Text that the answer is likely to resemble.")
    ] = None,
    prediction_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The same, from a file.")
    ] = None,
    logprobs: Annotated[
        int | None, typer.Option(metavar="N", help="With --json: logprobs and N alternatives.")
    ] = None,
    json_schema: Annotated[
        str | None, typer.Option(metavar="FILE|JSON", help="The answer is JSON of this schema.")
    ] = None,
    disk_cache: DiskCacheOption = "auto",
) -> None:
    """Stream an answer, then one line of statistics on stderr. Or answer a file of prompts."""
    if input_file and explain:
        raise InputError("--input does not go with --explain; leave one out")
    if output and not input_file:
        raise InputError("--output needs --input; for one answer, redirect standard output")
    if raw and system is not None:
        raise InputError("--system needs the chat template; leave out one of --system and --raw")
    if logprobs is not None and not (as_json or input_file):
        raise InputError("--logprobs are printed only as JSON; add --json")
    if prediction is not None and prediction_file:
        raise InputError("give only one of --prediction and --prediction-file")
    prediction = read_text(prediction_file) if prediction_file else prediction
    params = sampling.params(
        logprobs=logprobs, prediction=prediction, json_schema=_schema(json_schema)
    )
    if input_file:
        entries, delimiter = (
            (read_prompts(input_file), ",")
            if prompt is None
            else filled_prompts(prompt, input_file)
        )
        table = (
            AnswerTable(output, delimiter, params.json_schema)
            if output and is_table(output)
            else None
        )
        entries = entries if system is None else [entry.with_system(system) for entry in entries]
        answers.answer_all(entries, output, model.config(disk_cache), params, raw, table)
        return
    text = _prompt_text(prompt, raw)
    messages = [{"role": "system", "content": system or ""}, {"role": "user", "content": text}]

    runtime = load_runtime(model.config(disk_cache))
    requests = runtime.chat.requests(text if system is None else messages, params, raw)
    printer = (
        Explanation() if explain else AnswerPrinter(separate_reasoning=json_schema is not None)
    )
    chunks, driver = [], runtime.driver()
    for chunk in driver.run(requests, progress=True):
        chunks.append(chunk)
        if not as_json:
            printer.show(chunk)
    completion = chunks[-1].completion
    assert completion
    if as_json:
        print(
            json.dumps(
                answer_file.as_json(completion)
                | ({"explain": as_records(chunks)} if explain else {})
            )
        )
    else:
        printer.finish()
    statistics = statistics_line(completion.stats, driver.engine)
    print(f"{statistics}, {runtime.target.description}", file=sys.stderr)
    if completion.finish_reason == "length":
        is_full = len(completion.token_ids) != params.max_tokens
        full = f"the context of {runtime.target.context} tokens is full"
        cause = full if is_full else "--max-tokens is reached"
        if json_schema is not None:
            limit = "--context" if is_full else "it"
            raise GenerationError(f"the JSON is cut off, since {cause}; raise {limit}")
        if is_full:
            say(f"the answer is cut off, since {cause}; see --context")


def _schema(given: str | None) -> dict[str, Any] | None:
    if given is None:
        return None
    if not isinstance(schema := parse_json(inline_or_file(given), "--json-schema"), dict):
        raise refuse("--json-schema", "a JSON object", schema)
    return schema


def _prompt_text(prompt: str | None, raw: bool) -> str:
    """The prompt: any text that is piped in, followed by the argument."""
    stdin, piped = sys.stdin, ""
    is_piped = bool(stdin and stdin.readable() and not stdin.isatty())
    if prompt == "-" or (is_piped and (prompt is None or _pipe_has_input(stdin))):
        piped = read_stream(
            stdin.buffer if stdin else io.BytesIO(), "standard input", _MAX_PROMPT_BYTES
        )
    asked = None if prompt == "-" else prompt
    piped = piped.strip("\n") if asked or not raw else piped
    if not (text := "\n\n".join(filter(None, [piped, asked]))):
        raise InputError('the prompt is empty; try: forerun generate "Name five rivers."')
    return text


def _pipe_has_input(stdin: TextIO) -> bool:
    """Waits briefly for input, since a parent process may hold a pipe open and never write."""
    with contextlib.suppress(io.UnsupportedOperation):  # stdin is no file, and so cannot block
        if not has_input(stdin, _PIPE_SECONDS):
            say(
                f"standard input has been silent for {_PIPE_SECONDS} s, so it is left out; give "
                f"<{os.devnull} to skip the wait, or - as the prompt to wait for it"
            )
            return False
    return True

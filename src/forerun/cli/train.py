"""`forerun train`."""

import shlex
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from forerun.cli.model_fingerprint import model_fingerprint
from forerun.cli.options import ModelOptions, with_groups
from forerun.config import DrafterKind
from forerun.errors import InputError, ModelError, how_to_add
from forerun.prompt_files.prompt_entries import read_prompts
from forerun.runtime.model import Model
from forerun.runtime.placement import has_torch, place_target
from forerun.utils.checks import check_choice, check_number
from forerun.utils.progress import printable, say

if TYPE_CHECKING:
    from forerun.training.run import TrainingResult

_MAX_MINUTES = 7 * 24 * 60


@with_groups
def train(
    output: Annotated[
        Path, typer.Option(metavar="DIR", help="A new or empty folder, or a run to resume.")
    ],
    model: ModelOptions,
    kind: Annotated[
        str, typer.Option(metavar="head|distill", help="Make a head, or tune --draft MODEL.")
    ] = "head",
    minutes: Annotated[
        float, typer.Option(metavar="M", help="For everything, making the data included.")
    ] = 30,
    prompts: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Like those you will ask. Default: invented ones."),
    ] = None,
) -> None:
    """Train a drafter for a model. It is compared with the one that you had."""
    started, config = time.monotonic(), model.config()
    check_choice("--kind", kind, ["head", "distill"])
    check_number("--minutes", minutes, 0.05, _MAX_MINUTES)
    students = [spec.name for spec in config.drafters if spec.kind is DrafterKind.CHECKPOINT]
    if kind == "distill" and len(students) != 1:
        raise InputError("--kind distill tunes one small model; name it with --draft MODEL")
    entries = read_prompts(prompts) if prompts else []
    if not has_torch():
        raise ModelError(f"training needs PyTorch; {how_to_add('train')}")
    target = place_target(config)
    student = Model.open(students[0]) if kind == "distill" else None
    from forerun.training.run import TrainingJob, TrainingRun

    job = TrainingJob(
        kind=kind,
        target=target,
        config=config,
        student=student,
        fingerprints=[model_fingerprint(opened) for opened in (target.model, student) if opened],
        entries=entries,
        output=output.expanduser(),
        seconds=60 * minutes,
        started=started,
    )
    try:
        outcome = TrainingRun(job).complete()
    except KeyboardInterrupt:
        say("stopped; the same command resumes")
        raise
    _report(outcome, str(output))


def _report(outcome: "TrainingResult", folder: str) -> None:
    verdict = outcome.verdict
    print(
        f"Held-out acceptance of the first guess went from {outcome.initial_acceptance:.1%} to "
        f"{outcome.acceptance:.1%}. Over plain decoding, on {verdict.prompts} held-out prompts:"
    )
    for name, side in ((verdict.baseline, verdict.before), (f"lookup + {folder}", verdict.after)):
        print(
            f"  {verdict.speedup(side):.2f} times the speed, {side.tokens_per_pass:.2f} tokens a "
            f"pass: {printable(name)}"
        )
    if verdict.better:
        print(printable(f"It is faster. Use it with --draft lookup --draft {shlex.quote(folder)}"))
        if outcome.enlisted:
            print("On this machine, --draft auto now counts it among its candidates.")
    else:
        print(
            "It is not better than what you had, so keep that. More --minutes, or --prompts like "
            "those that you ask, may help."
        )

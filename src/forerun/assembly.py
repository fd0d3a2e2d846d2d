"""Chooses a drafter for a model, and puts an engine together."""

import logging
import os
from dataclasses import dataclass

from forerun import _native
from forerun.backends.native import NativeBackend, chosen_kernels
from forerun.engine.loop import Engine
from forerun.errors import ModelError, ResourceError
from forerun.loading import Model, Part, load_backend, plan_memory, warm_up
from forerun.models.layout import PRECISIONS
from forerun.speculation.draft_model import DraftModel
from forerun.speculation.speculator import Speculator
from forerun.speculation.verifiers import VERIFIERS

SIBLINGS = {
    f"huggingfacetb/smollm2-{size}{kind.lower()}": f"HuggingFaceTB/SmolLM2-135M{kind}"
    for size in ("1.7b", "360m")
    for kind in ("", "-Instruct")
}

_log = logging.getLogger("forerun")


@dataclass(frozen=True)
class Settings:
    """The options of `LLM`, checked."""

    draft: str | os.PathLike[str]
    draft_tokens: int | None
    verify: str
    precision: str
    context: int | None
    threads: int
    memory: int | None


def assemble(model: Model, settings: Settings) -> Engine:
    target, draft = _load(model, settings)
    if target.context < (settings.context or model.spec.context):
        _log.warning(
            "memory allows a context of %d tokens, not %d", target.context, model.spec.context
        )
    length = _best_length() if settings.draft_tokens is None else settings.draft_tokens
    speculator = Speculator(
        DraftModel(draft, target.vocabulary) if draft else None,
        length,
        draws=settings.verify == "rejection",
    )
    return Engine(target, speculator, VERIFIERS[settings.verify])


def _best_length() -> int:
    return 4 if chosen_kernels() == "avx512" else 2


def _load(model: Model, settings: Settings) -> tuple[NativeBackend, NativeBackend | None]:
    chosen_kernels()
    pool = _native.Pool(settings.threads)
    target = Part(model, PRECISIONS[settings.precision])
    budget = plan_memory([target], settings.context, settings.memory)
    name = SIBLINGS.get(model.name.lower()) if settings.draft == "auto" else settings.draft
    if name is None or name == "none" or settings.draft_tokens == 0:
        return load_backend(target, budget, pool), None
    try:
        part = _draft_part(name, target)
        shared_budget = plan_memory([target, part], settings.context, settings.memory)
        draft = load_backend(part, shared_budget, pool)
    except (ModelError, ResourceError) as error:
        if settings.draft != "auto":
            raise
        _log.warning("going on without a draft model: %s", error)
        return load_backend(target, budget, pool), None
    warm_up(draft)
    return load_backend(target, shared_budget, pool, draft if part == target else None), draft


def _draft_part(name: str | os.PathLike[str], target: Part) -> Part:
    model = Model(name)
    if model.source.identity == target.model.source.identity:
        return target
    model.check_can_draft_for(target.model)
    return Part(model, PRECISIONS["q4"])

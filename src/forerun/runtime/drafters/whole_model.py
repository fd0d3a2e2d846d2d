"""The drafters that are language models of their own: a smaller one, or the target at q4."""

from typing import ClassVar

from forerun._native import Format
from forerun.config import DrafterKind, EngineConfig
from forerun.errors import InputError
from forerun.models.spec import ModelSpec
from forerun.runtime.drafters.base import Candidate, DrafterLoader, ProposerSetup
from forerun.runtime.loaders.base import ModelLoader, TargetLoader
from forerun.runtime.loaders.native_loaders import (
    NativeDraftModelLoader,
    NativeLoader,
    SharedKvLoader,
    SharedWeightsLoader,
)
from forerun.runtime.model import Model
from forerun.runtime.placement import on_torch
from forerun.runtime.provenance import checked_provenance
from forerun.speculation.proposers.base import Proposer
from forerun.speculation.proposers.draft_model import DraftModelProposer
from forerun.speculation.proposers.foreign_model import ForeignModelProposer
from forerun.speculation.runners.draft_runner import DraftRunner, SelfRunner
from forerun.text.transcoder import Transcoder
from forerun.weights.packed.layout import PRECISIONS, Precision

_FOUR_BITS = (
    Format.q4,
    Format.q4_0,
    Format.q4_1,
    Format.q4_k,
    Format.iq4_nl,
    Format.iq4_xs,
    Format.mxfp4,
)


class _WholeModelLoader(DrafterLoader):
    runner: ClassVar[type[DraftRunner]] = DraftRunner
    transcoder: Transcoder | None = None  # if its tokenizer is not the target's

    def proposers(self, name: str, setup: ProposerSetup) -> list[Proposer]:
        assert self.backend
        width, trained = setup.target.vocabulary, self.trained_acceptance
        runner = self.runner(
            self.backend,
            self.backend.vocabulary if self.transcoder else width,
            setup.costs(self.backend),
            setup.clock,
        )
        if self.transcoder:
            return [
                ForeignModelProposer(name, runner, self.transcoder, width, setup.draws, trained)
            ]
        return [DraftModelProposer(name, runner, setup.draws, trained)]


class DraftModelLoader(_WholeModelLoader):
    @staticmethod
    def accepts(candidate: Candidate) -> bool:
        return candidate.checkpoint is not None

    def __init__(self, candidate: Candidate) -> None:
        super().__init__(candidate)
        _, checkpoint, target, config = candidate
        assert checkpoint
        model = Model(checkpoint)
        if checkpoint.identity == target.identity and isinstance(target, NativeLoader):
            self.weights = SharedWeightsLoader(target)
            return
        self.transcoder = model.transcoder_for(target.model)
        self.provenance = checked_provenance(checkpoint, target.model)
        self.weights = _place(model, target, config, distilled=self.provenance is not None)


class SelfLoader(_WholeModelLoader):
    runner = SelfRunner

    @staticmethod
    def accepts(candidate: Candidate) -> bool:
        return candidate.spec.kind is DrafterKind.SELF

    def __init__(self, candidate: Candidate) -> None:
        super().__init__(candidate)
        target = candidate.target
        if not isinstance(target, NativeLoader) or target.precision.layers in _FOUR_BITS:
            raise InputError(
                "--draft self drafts with the target at q4, so it needs the native backend and "
                "more bits than that, such as --precision bf16 or q8"
            )
        self.weights = SharedKvLoader(target, PRECISIONS["q4"])


def _draft_precision(spec: ModelSpec, distilled: bool) -> Precision:
    """q4, but q8 for the LM head and for grouped keys and values, where errors cost most.

    All at q8 gave up to 5% more tokens a pass, which its slower step cancelled. A q4 LM head
    made a step 12% cheaper, and lost as much in acceptance.
    """
    # Training leaves its weights on q4_0's grid, which any other format would round again.
    format = Format.q4_0 if distilled else Format.q4
    if spec.attention.kv_heads == spec.attention.heads:
        return Precision("q4", format, Format.q8)
    layers = range(len(spec.layers))
    finer = tuple((f"{layer}.{role}", Format.q8) for layer in layers for role in ("key", "value"))
    return Precision("q4_mixed", format, Format.q8, finer)


def _place(
    model: Model, target: TargetLoader, config: EngineConfig, distilled: bool
) -> ModelLoader:
    device = config.draft_device
    if model.is_gguf:
        if device not in (None, "cpu"):
            raise InputError("a GGUF drafter runs on the CPU; leave out --draft-device")
    elif not isinstance(target, NativeLoader):
        precision = "auto" if device else config.precision
        return on_torch(model, precision, device or config.device, config, "this drafter")
    elif device not in (None, "cpu") or (model.not_native and config.backend == "auto"):
        return on_torch(model, "auto", device, config, model.not_native or "--draft-device")
    own = model.checkpoint.own_precision(model.spec)
    return NativeDraftModelLoader(model, own or _draft_precision(model.spec, distilled))

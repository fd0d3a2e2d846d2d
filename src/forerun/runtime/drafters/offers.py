"""The drafters that exist for a target, ranked by expected gain. Nothing is downloaded for that."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from forerun.config import MTP, DrafterKind
from forerun.models.own_drafters import mtp_spec
from forerun.runtime.drafters.own_drafter import OWN_ACCEPTANCE, has_mtp
from forerun.runtime.drafters.small_models import GENERAL, SMALL_MODELS, SmallModel, assistant_of
from forerun.runtime.loaders.base import TargetLoader
from forerun.runtime.loaders.native_loaders import NativeLoader, sparsity_of
from forerun.runtime.trained_drafters import trained_for
from forerun.speculation.policy.costs import DENSE, EXPERT_GROWTH_PRIOR, Sparsity
from forerun.utils.sizes import format_size
from forerun.weights.hub import hub_client
from forerun.weights.packed.layout import OwnDrafterLayout
from forerun.weights.safetensors.folder import WEIGHTS

_MIN_SIZE_RATIO = 2.4  # a drafter that is not this much smaller costs about what it saves
_MIN_GAIN = 1.05
# How often the first draft token is right, measured with the general model on SmolLM2-1.7B.
_SIBLING_ACCEPTANCE = 0.72
_ACCEPTANCE_PER_DOUBLING = 0.025  # of the sibling's size: an assumption
_FOREIGN_ACCEPTANCE = 0.6  # with another tokenizer: measured on SmolLM3, and rounded down
_FOREIGN_STEPS = 1.15  # draft steps for each of the target's tokens
# What each draft token adds to a pass, as a share: between AVX2's and VNNI's.
_ROW_COST = 0.08
# A layer's fixed cost, in the bytes that could be streamed meanwhile.
_LAYER_BYTES = 2e6
_LAYER_BYTES_ON_GPU = 100e6
_NATIVE_BYTES_A_WEIGHT = 0.67  # q4, with an output matrix at q8


class Offer(NamedTuple):
    """A drafter that `--draft auto` could add to lookup."""

    name: str  # as `--draft` takes it
    reason: str
    gain: float  # expected, over plain decoding
    size: float = 0  # of the weights, if they come from the hub
    kind: DrafterKind = DrafterKind.CHECKPOINT

    def download(self) -> str:
        """The size of the download, or "" if none is needed."""
        return (
            format_size(self.size) if self.size and not hub_client.has(self.name, WEIGHTS) else ""
        )


def offers_for(target: TargetLoader) -> list[Offer]:
    """The drafters that are worth taking for a target, best first."""
    offers = {offer.name: offer for offer in _published(target)}
    if isinstance(target, NativeLoader):
        offers |= {offer.name: offer for offer in _own(target)}
    for trained in trained_for(target.model):
        # It was raced on its own prompts, so only its lead carries over to the others' estimates.
        rival = offers.get(trained.rival)
        gain = rival.gain * trained.lead if rival else trained.speedup
        offers[trained.folder] = Offer(trained.folder, "it was trained for this model", gain)
    worthwhile = (offer for offer in offers.values() if offer.gain >= _MIN_GAIN)
    return sorted(worthwhile, key=lambda offer: offer.gain, reverse=True)


def announcement(chosen: Offer, others: list[Offer]) -> str:
    size = chosen.download()
    download = f" (a download of {size})" if size else ""
    rivals = "".join(f", {Path(one.name).name} {one.gain:.1f}" for one in others[:1])
    return (
        f"drafting with {chosen.name}{download}: {chosen.reason}, and should gain about "
        f"{chosen.gain:.1f} times{rivals}"
    )


def chain_gain(acceptance: float, step_cost: float, sparsity: Sparsity = DENSE) -> float:
    """The speed-up of the best fixed-length chain. `step_cost` is a share of the target's pass."""

    def cost(length: int) -> float:
        rows = max(length * _ROW_COST, EXPERT_GROWTH_PRIOR * sparsity.growth(length + 1))
        return 1 + length * step_cost + rows

    return max(
        (1 - acceptance ** (length + 1)) / (1 - acceptance) / cost(length) for length in range(1, 9)
    )


def _own(target: NativeLoader) -> Iterator[Offer]:
    spec, layout = target.model.spec, target.layout

    def gain(step_bytes: float, layers: int) -> float:
        step = (step_bytes + _LAYER_BYTES * layers) / _pass_bytes(target)
        return chain_gain(OWN_ACCEPTANCE, step, sparsity_of(layout))

    if (mtp := mtp_spec(spec)) and has_mtp(target.model.checkpoint, mtp):
        head = layout.tensors["head"]
        step = OwnDrafterLayout(mtp, target.precision).bytes_per_pass + head.end - head.start
        yield Offer(MTP.name, "it is the model's own", gain(step, 1), kind=MTP.kind)
    if target.model.encoder.template and (assistant := assistant_of(spec)):
        name, parameters = assistant
        yield Offer(name, "it was made for this model", gain(parameters, 4), 2 * parameters)


def _pass_bytes(target: TargetLoader) -> float:
    """The bytes that a pass reads, with the layers' fixed costs counted as bytes."""
    read = target.layout.bytes_per_pass if isinstance(target, NativeLoader) else target.weight_bytes
    return read + (_LAYER_BYTES_ON_GPU if target.on_gpu else _LAYER_BYTES) * target.layers


def _published(target: TargetLoader) -> Iterator[Offer]:
    model = target.model
    for small in SMALL_MODELS:
        if target.parameters < _MIN_SIZE_RATIO * small.parameters:
            continue
        if small.is_sibling_of(model):
            doublings = math.log2(small.parameters / GENERAL.parameters)
            acceptance = _SIBLING_ACCEPTANCE + _ACCEPTANCE_PER_DOUBLING * doublings
            reason, steps = "it is the small model of this family", 1.0
        elif small is GENERAL:
            acceptance, steps = _FOREIGN_ACCEPTANCE, _FOREIGN_STEPS
            reason = "it is a general small model, whose steps are cheap"
        else:
            continue
        layout = target.layout if isinstance(target, NativeLoader) else None
        gain = chain_gain(acceptance, steps * _step_cost(small, target), sparsity_of(layout))
        yield Offer(small.name_for(model), reason, gain, 2 * small.parameters)


def _step_cost(small: SmallModel, target: TargetLoader) -> float:
    layer = _LAYER_BYTES_ON_GPU if target.on_gpu else _LAYER_BYTES
    each = _NATIVE_BYTES_A_WEIGHT
    if not isinstance(target, NativeLoader):
        each = target.weight_bytes / target.parameters
    return (each * small.parameters + layer * small.layers) / _pass_bytes(target)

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
from forerun.speculation.policy.costs import DENSE, NOVELTY, Sparsity
from forerun.utils.sizes import format_size
from forerun.weights.hub import hub_client
from forerun.weights.packed.layout import OwnDrafterLayout
from forerun.weights.safetensors.folder import WEIGHTS

# A drafter that is not this much smaller, or that gains less than this, costs about what it saves.
_LEAST_RATIO, _LEAST_GAIN = 2.4, 1.05
# How often a first guess is right, as measured with the general model on SmolLM2-1.7B and, rounded
# down for other languages, on SmolLM3. What a larger sibling adds is an assumption.
_SIBLING_ACCEPTANCE, _GAIN_A_DOUBLING, _STRANGER_ACCEPTANCE = 0.72, 0.025, 0.6
_STRANGER_STEPS = 1.15  # for each of the target's tokens
# Of a pass, for each guess: between what AVX2 and VNNI take.
_ROW_COST = 0.08
# A layer's fixed cost, in the bytes that could be streamed meanwhile.
_LAYER_BYTES, _LAYER_BYTES_ON_GPU = 2e6, 100e6
_NATIVE_BYTES_A_WEIGHT = 0.67  # q4, with an output matrix at q8


class Offer(NamedTuple):
    """A drafter that `--draft auto` could add to lookup."""

    name: str  # as `--draft` takes it
    reason: str
    gain: float  # expected, over plain decoding
    size: float = 0  # of the weights, if they come from the hub
    kind: DrafterKind = DrafterKind.CHECKPOINT

    def download(self) -> str:
        """Its size, if it is still to be made."""
        return (
            format_size(self.size) if self.size and not hub_client.has(self.name, WEIGHTS) else ""
        )


def offers_for(target: TargetLoader) -> list[Offer]:
    """Best first."""
    offers = {offer.name: offer for offer in _published(target)}
    if isinstance(target, NativeLoader):
        offers |= {offer.name: offer for offer in _own(target)}
    for trained in trained_for(target.model):
        # It was raced on its own prompts, so only its lead carries over to the others' estimates.
        rival = offers.get(trained.rival)
        gain = rival.gain * trained.lead if rival else trained.speedup
        offers[trained.folder] = Offer(trained.folder, "it was trained for this model", gain)
    worthwhile = (offer for offer in offers.values() if offer.gain >= _LEAST_GAIN)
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
    """Of the best fixed chain. The cost is a share of the target's pass."""

    def cost(length: int) -> float:
        rows = max(length * _ROW_COST, NOVELTY * sparsity.growth(length + 1))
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
    """With what the layers' fixed costs come to."""
    read = target.layout.bytes_per_pass if isinstance(target, NativeLoader) else target.weight_bytes
    return read + (_LAYER_BYTES_ON_GPU if target.on_gpu else _LAYER_BYTES) * target.layers


def _published(target: TargetLoader) -> Iterator[Offer]:
    model = target.model
    for small in SMALL_MODELS:
        if target.parameters < _LEAST_RATIO * small.parameters:
            continue
        if small.is_sibling_of(model):
            doublings = math.log2(small.parameters / GENERAL.parameters)
            acceptance = _SIBLING_ACCEPTANCE + _GAIN_A_DOUBLING * doublings
            reason, steps = "it is the small model of this family", 1.0
        elif small is GENERAL:
            acceptance, steps = _STRANGER_ACCEPTANCE, _STRANGER_STEPS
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

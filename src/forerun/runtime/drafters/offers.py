"""The drafters that exist for a target, ranked by expected gain. Nothing is downloaded for that."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from forerun.config import MTP, DrafterKind
from forerun.models.own_drafters import mtp_spec
from forerun.runtime.drafters.own_drafter import OWN_ACCEPTANCE, has_mtp
from forerun.runtime.drafters.published import Published, published_for
from forerun.runtime.drafters.small_models import GENERAL, SMALL_MODELS, SmallModel
from forerun.runtime.loaders.base import TargetLoader
from forerun.runtime.loaders.native_loaders import NativeLoader, sparsity_of
from forerun.runtime.trained_drafters import trained_for
from forerun.speculation.policy.costs import DENSE, EXPERT_GROWTH_PRIOR, Sparsity
from forerun.utils.sizes import format_size
from forerun.weights.gguf.companions import companions
from forerun.weights.gguf.gguf_checkpoint import GgufCheckpoint
from forerun.weights.hub import hub_client
from forerun.weights.packed.layout import OwnDrafterLayout
from forerun.weights.safetensors.folder import WEIGHTS

_MIN_SIZE_RATIO = 2.4  # a drafter that is not this much smaller costs about what it saves
_MIN_GAIN = 1.05
# How often the first draft token is right, measured with the general model on SmolLM2-1.7B.
_SIBLING_ACCEPTANCE = 0.72
_ACCEPTANCE_PER_DOUBLING = 0.025  # of the sibling's size: an assumption
_FOREIGN_ACCEPTANCE = 0.6  # with another tokenizer: measured on SmolLM3, and rounded down
# From their makers' tokens a pass, at the low end: 3.5 for block drafters, and 2.5 for heads.
_PUBLISHED_ACCEPTANCE = {"assistant": OWN_ACCEPTANCE, "block": 0.8, "head": 0.7}
_COMPANION_STEP_COST = 0.1  # as a share of the target's pass, since its file is not opened yet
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
    acceptance: float = 0  # expected, of its first guesses; 0 if it is known to work

    def download(self) -> str:
        """The size of the download, or "" if none is needed."""
        is_due = self.size and (
            self.name.endswith(".gguf") or not hub_client.has(self.name, WEIGHTS)
        )
        return format_size(self.size) if is_due else ""


def offers_for(target: TargetLoader) -> list[Offer]:
    """The drafters that are worth taking for a target, best first."""
    listed = published_for(target.model)
    others = [_published(target, one) for one in listed if _runs_beside(one, target)]
    offers = {offer.name: offer for offer in (*_small(target), *others)}
    if isinstance(target, NativeLoader):
        # Where users have compared them, a model's own drafter was a little faster than the others.
        least = _MIN_GAIN * max((offer.gain for offer in others), default=0)
        own = (one._replace(gain=max(one.gain, least)) for one in _own(target, listed))
        offers |= {offer.name: offer for offer in own}
    for trained, acceptance in trained_for(target.model):
        # It was raced on its own prompts, so only its lead carries over to the others' estimates.
        rival = offers.get(trained.rival)
        gain = rival.gain * trained.lead if rival else trained.speedup
        reason = "it was trained for this model"
        offers[trained.folder] = Offer(trained.folder, reason, gain, acceptance=acceptance)
    worthwhile = (offer for offer in offers.values() if offer.gain >= _MIN_GAIN)
    return sorted(worthwhile, key=lambda offer: offer.gain, reverse=True)


def announcement(chosen: Offer, others: list[Offer]) -> str:
    size = chosen.download()
    download = f" (a download of about {size})" if size else ""
    rivals = "".join(f", {Path(one.name).name} {one.gain:.1f}" for one in others[:1])
    return (
        f"drafting with {chosen.name}{download}: {chosen.reason}, and should gain about "
        f"{chosen.gain:.1f} times{rivals}"
    )


def chain_gain(
    acceptance: float, step_cost: float, sparsity: Sparsity = DENSE, block_cost: float = 0
) -> float:
    """The speed-up of the best fixed-length chain. The costs are shares of the target's pass."""

    def cost(length: int) -> float:
        rows = max(length * _ROW_COST, EXPERT_GROWTH_PRIOR * sparsity.growth(length + 1))
        return 1 + block_cost + length * step_cost + rows

    return max(
        (1 - acceptance ** (length + 1)) / (1 - acceptance) / cost(length) for length in range(1, 9)
    )


def _own(target: NativeLoader, listed: list[Published]) -> Iterator[Offer]:
    spec, layout = target.model.spec, target.layout

    def gain(step_bytes: float, layers: int) -> float:
        step = (step_bytes + _LAYER_BYTES * layers) / _pass_bytes(target)
        return chain_gain(OWN_ACCEPTANCE, step, sparsity_of(layout))

    most = math.inf  # for an assistant, which comes after the model's own files
    if (mtp := mtp_spec(spec)) and has_mtp(target.model.checkpoint, mtp):
        head = layout.tensors["head"]
        step = OwnDrafterLayout(mtp, target.precision).bytes_per_pass + head.end - head.start
        yield Offer(MTP.name, "it is the model's own", gain(step, 1), 0, MTP.kind, OWN_ACCEPTANCE)
    elif isinstance(files := target.model.checkpoint, GgufCheckpoint):
        guess = chain_gain(OWN_ACCEPTANCE, _COMPANION_STEP_COST, sparsity_of(layout))
        for name, size in companions(files.location):
            most = guess
            yield Offer(name, "it comes with the model", guess, size, acceptance=OWN_ACCEPTANCE)
    for one in listed:
        if one.kind == "assistant":
            yield _published(target, one)._replace(gain=min(gain(1e6 * one.millions, 4), most))


def _runs_beside(drafter: Published, target: TargetLoader) -> bool:
    """A block drafter runs only on the CPU, where it would hold a GPU's target back."""
    return drafter.kind == "head" or (drafter.kind == "block" and not target.on_gpu)


def _published(target: TargetLoader, drafter: Published) -> Offer:
    parameters, acceptance = 1e6 * drafter.millions, _PUBLISHED_ACCEPTANCE[drafter.kind]
    read = _bytes_a_weight(target) * parameters
    read += drafter.borrows_head * target.vocabulary * target.hidden
    if drafter.kind == "head":  # most of its parameters are an embedding, which is not streamed
        read /= 2
    cost = read / _pass_bytes(target) * (1 + (drafter.block - 1) * _ROW_COST)
    step, block = (0.0, cost) if drafter.kind == "block" else (cost, 0.0)
    gain = chain_gain(acceptance, step, _sparsity(target), block)
    reason = "it was made for this model"
    return Offer(drafter.id, reason, gain, 2 * parameters, acceptance=acceptance)


def _sparsity(target: TargetLoader) -> Sparsity:
    return sparsity_of(target.layout if isinstance(target, NativeLoader) else None)


def _bytes_a_weight(target: TargetLoader) -> float:
    """What a drafter's weight takes beside this target."""
    is_native = isinstance(target, NativeLoader)
    return _NATIVE_BYTES_A_WEIGHT if is_native else target.weight_bytes / target.parameters


def _pass_bytes(target: TargetLoader) -> float:
    """The bytes that a pass reads, with the layers' fixed costs counted as bytes."""
    read = target.layout.bytes_per_pass if isinstance(target, NativeLoader) else target.weight_bytes
    return read + (_LAYER_BYTES_ON_GPU if target.on_gpu else _LAYER_BYTES) * target.layers


def _small(target: TargetLoader) -> Iterator[Offer]:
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
        gain = chain_gain(acceptance, steps * _step_cost(small, target), _sparsity(target))
        expected = 0 if small is GENERAL else acceptance
        yield Offer(small.name_for(model), reason, gain, 2 * small.parameters, acceptance=expected)


def _step_cost(small: SmallModel, target: TargetLoader) -> float:
    layer = _LAYER_BYTES_ON_GPU if target.on_gpu else _LAYER_BYTES
    return (_bytes_a_weight(target) * small.parameters + layer * small.layers) / _pass_bytes(target)

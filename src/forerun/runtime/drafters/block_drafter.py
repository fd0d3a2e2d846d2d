"""DFlash and DSpark as drafters."""

from typing import cast

from forerun import _native
from forerun._native import Format
from forerun.backends.base import BlockDrafterBackend
from forerun.errors import InputError
from forerun.models.dflash import is_block_drafter
from forerun.runtime.drafters.base import Candidate, DrafterLoader, ProposerSetup
from forerun.runtime.loaders.base import MemoryPlan
from forerun.runtime.loaders.block_loader import NativeBlockDrafterLoader
from forerun.speculation.proposers.base import Proposer
from forerun.speculation.proposers.block_proposer import BlockProposer
from forerun.speculation.runners.block_runner import BlockRunner
from forerun.weights.block_checkpoint import BlockDrafterCheckpoint
from forerun.weights.checkpoint import CONFIG
from forerun.weights.packed.layout import Precision
from forerun.weights.safetensors.head_checkpoint import DrafterTarget

# The matrices outside the layers are small beside the LM head, so they keep more bits.
_FINER = (
    *("fuse", "markov_in", "markov_out"),
    *("selector_hidden", "selector_previous", "selector_next"),
)
_BLOCK_PRECISION = Precision("q4", Format.q4, Format.q4, tuple((one, Format.q8) for one in _FINER))
# A GGUF file with fewer bits than these is run as it is, since rounding twice would cost guesses.
_WIDE_FORMATS = (Format.f32, Format.f16, Format.bf16, Format.q8_0)


class BlockDrafterLoader(DrafterLoader):
    reads_hidden_states = True
    weights: NativeBlockDrafterLoader

    @staticmethod
    def accepts(candidate: Candidate) -> bool:
        files = candidate.checkpoint
        return files is not None and is_block_drafter(files.json(CONFIG, required=True))

    def __init__(self, candidate: Candidate) -> None:
        super().__init__(candidate)
        checkpoint, target = candidate.checkpoint, candidate.target
        assert checkpoint
        if candidate.config.draft_device not in (None, "cpu"):
            raise InputError("a block drafter runs on the CPU; leave out --draft-device")
        model, sizes = target.model, (target.layers, target.hidden, target.vocabulary)
        files = BlockDrafterCheckpoint(
            checkpoint,
            DrafterTarget(model.checkpoint, None, *sizes),
            lambda: max(model.tokenizer.vocabulary.values()) + 1,
        )
        own = checkpoint.own_precision(files.spec)
        precision = own if own and own.layers not in _WIDE_FORMATS else _BLOCK_PRECISION
        self.weights = NativeBlockDrafterLoader(files, target, precision)

    def prepare(self, plan: MemoryPlan, pool: _native.Pool) -> None:
        self.weights.read(pool)

    def proposers(self, name: str, setup: ProposerSetup) -> list[Proposer]:
        backend, hidden = cast(BlockDrafterBackend, self.backend), setup.target.kv.hidden
        runner = BlockRunner(backend, hidden, setup.costs(backend), setup.clock)
        return [BlockProposer(name, runner)]

"""DFlash and DSpark as drafters."""

from typing import cast

from forerun._native import Format
from forerun.backends.base import BlockDrafterBackend
from forerun.errors import InputError
from forerun.models.dflash import is_block_drafter
from forerun.runtime.drafters.base import Candidate, DrafterLoader, ProposerSetup
from forerun.runtime.loaders.block_loader import NativeBlockDrafterLoader
from forerun.speculation.proposers.base import Proposer
from forerun.speculation.proposers.block_proposer import BlockProposer
from forerun.speculation.runners.block_runner import BlockRunner
from forerun.weights.checkpoint import CONFIG
from forerun.weights.packed.layout import Precision
from forerun.weights.safetensors.block_checkpoint import BlockDrafterCheckpoint
from forerun.weights.safetensors.folder import Folder
from forerun.weights.safetensors.head_checkpoint import DrafterTarget

# The Markov matrices are small beside the LM head, so they keep more bits.
_FINER = tuple((role, Format.q8) for role in ("fuse", "markov_in", "markov_out"))
_BLOCK_PRECISION = Precision("q4", Format.q4, Format.q4, _FINER)


class BlockDrafterLoader(DrafterLoader):
    reads_hidden_states = True

    @staticmethod
    def accepts(candidate: Candidate) -> bool:
        folder = candidate.checkpoint
        return isinstance(folder, Folder) and is_block_drafter(folder.json(CONFIG, required=True))

    def __init__(self, candidate: Candidate) -> None:
        super().__init__(candidate)
        folder, target = candidate.checkpoint, candidate.target
        assert isinstance(folder, Folder)
        if candidate.config.draft_device not in (None, "cpu"):
            raise InputError("a block drafter runs on the CPU; leave out --draft-device")
        model, sizes = target.model, (target.layers, target.hidden, target.vocabulary)
        files = BlockDrafterCheckpoint(
            folder,
            DrafterTarget(model.checkpoint, None, *sizes),
            lambda: max(model.tokenizer.vocabulary.values()) + 1,
        )
        self.weights = NativeBlockDrafterLoader(files, target, _BLOCK_PRECISION)

    def proposers(self, name: str, setup: ProposerSetup) -> list[Proposer]:
        backend, hidden = cast(BlockDrafterBackend, self.backend), setup.target.kv.hidden
        runner = BlockRunner(backend, hidden, setup.costs(backend), setup.clock)
        return [BlockProposer(name, runner)]

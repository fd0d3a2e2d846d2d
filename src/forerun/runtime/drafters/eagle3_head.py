"""An EAGLE-3 head as a drafter."""

from typing import cast

from forerun._native import Format
from forerun.backends.base import DraftHeadBackend
from forerun.config import EngineConfig
from forerun.models.eagle3 import is_draft_head
from forerun.runtime.drafters.base import Candidate, DrafterLoader, ProposerSetup
from forerun.runtime.loaders.base import ModelLoader, TargetLoader
from forerun.runtime.loaders.native_loaders import NativeDraftHeadLoader, NativeLoader
from forerun.runtime.placement import require_torch
from forerun.runtime.provenance import checked_provenance
from forerun.speculation.proposers.base import Proposer
from forerun.speculation.proposers.draft_model import DraftModelProposer
from forerun.speculation.runners.head_runner import HeadRunner
from forerun.weights.checkpoint import CONFIG
from forerun.weights.packed.layout import Precision
from forerun.weights.safetensors.folder import Folder
from forerun.weights.safetensors.head_checkpoint import DrafterTarget, DraftHeadCheckpoint

# A draft head's LM head is a third of its step, so there q4 pays.
_HEAD_PRECISION = Precision("q4", Format.q4, Format.q4, (("fuse", Format.q8),))


class HeadLoader(DrafterLoader):
    reads_hidden_states = True

    @staticmethod
    def accepts(candidate: Candidate) -> bool:
        folder = candidate.checkpoint
        return isinstance(folder, Folder) and is_draft_head(folder.json(CONFIG, required=True))

    def __init__(self, candidate: Candidate) -> None:
        super().__init__(candidate)
        _, folder, target, config = candidate
        assert isinstance(folder, Folder)
        model, sizes = target.model, (target.layers, target.hidden, target.vocabulary)
        spec = None if model.not_native else model.spec
        head = DraftHeadCheckpoint(folder, DrafterTarget(model.checkpoint, spec, *sizes))
        self.weights = _place(head, target, config)
        self.provenance = checked_provenance(folder, model)

    def proposers(self, name: str, setup: ProposerSetup) -> list[Proposer]:
        head, hidden = cast(DraftHeadBackend, self.backend), setup.target.kv.hidden
        runner = HeadRunner(head, hidden, setup.costs(head), setup.clock, setup.has_lookup)
        return [DraftModelProposer(name, runner, setup.draws, self.trained_acceptance)]


def _place(head: DraftHeadCheckpoint, target: TargetLoader, config: EngineConfig) -> ModelLoader:
    if isinstance(target, NativeLoader) and config.draft_device in (None, "cpu"):
        return NativeDraftHeadLoader(head, _HEAD_PRECISION)
    require_torch(head.name, "--draft-device")
    from forerun.runtime.loaders.torch_loaders import TorchDraftHeadLoader

    return TorchDraftHeadLoader(head, config.draft_device or config.device)

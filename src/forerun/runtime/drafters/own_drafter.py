"""A drafter from the model's makers: a layer for multi-token prediction, or an assistant."""

from typing import cast

from forerun import _native
from forerun.backends.base import DraftHeadBackend
from forerun.config import DrafterKind
from forerun.errors import InputError, ModelError, Unsupported
from forerun.models.own_drafters import (
    AssistantSpec,
    MtpSpec,
    is_assistant,
    mtp_spec,
    read_assistant_spec,
)
from forerun.models.spec import read_spec
from forerun.runtime.drafters.base import Candidate, DrafterLoader, ProposerSetup
from forerun.runtime.loaders.base import MemoryPlan
from forerun.runtime.loaders.native_loaders import NativeLoader
from forerun.runtime.loaders.own_drafter_loader import OwnDrafterLoader
from forerun.speculation.proposers.base import Proposer
from forerun.speculation.proposers.draft_model import DraftModelProposer
from forerun.speculation.runners.assistant_runner import AssistantRunner
from forerun.speculation.runners.head_runner import HeadRunner
from forerun.weights.checkpoint import CONFIG, Checkpoint
from forerun.weights.gguf.gguf_checkpoint import GgufCheckpoint
from forerun.weights.packed.layout import PRECISIONS, OwnDrafterLayout

# The acceptance to assume until it has been measured. These drafters' makers report more.
OWN_ACCEPTANCE = 0.75


def has_mtp(files: Checkpoint, spec: MtpSpec) -> bool:
    return files.weights(spec).holds(OwnDrafterLayout(spec, PRECISIONS["q8"]).tensors["intake"])


class OwnDrafter(DrafterLoader):
    reads_hidden_states = True
    weights: OwnDrafterLoader

    @staticmethod
    def accepts(candidate: Candidate) -> bool:
        files = candidate.checkpoint
        if files is None:
            return candidate.spec.kind is DrafterKind.MTP
        only_mtp = isinstance(files, GgufCheckpoint) and files.is_only_mtp
        return only_mtp or is_assistant(files.json(CONFIG, required=True))

    def __init__(self, candidate: Candidate) -> None:
        super().__init__(candidate)
        _, files, target, config = candidate
        if not isinstance(target, NativeLoader) or config.draft_device not in (None, "cpu"):
            raise ModelError(
                f"--draft {self.spec.name} shares weights with the model on the native backend; "
                "add --backend native, and leave out --draft-device"
            )
        files = files or target.model.checkpoint
        try:
            self._model_spec = _read_spec(files, target)
        except Unsupported as error:
            raise ModelError(
                f"the drafter {self.spec.name} does not fit {target.name}: {error}; use the model "
                "that it was made for, or another --draft"
            ) from None
        except InputError as error:
            raise ModelError(f"{files.name}, {CONFIG}: {error}") from None
        self.weights = OwnDrafterLoader(files, self._model_spec, target)

    def prepare(self, plan: MemoryPlan, pool: _native.Pool) -> None:
        self.weights.read(pool)

    def proposers(self, name: str, setup: ProposerSetup) -> list[Proposer]:
        head, hidden = cast(DraftHeadBackend, self.backend), setup.target.kv.hidden
        kind = AssistantRunner if isinstance(self._model_spec, AssistantSpec) else HeadRunner
        # It was trained to see the whole text, so lookup beside it does not narrow its view.
        runner = kind(head, hidden, setup.costs(head), setup.clock, beside_lookup=False)
        return [DraftModelProposer(name, runner, setup.draws, OWN_ACCEPTANCE)]


def _read_spec(files: Checkpoint, target: NativeLoader) -> MtpSpec | AssistantSpec:
    config, theirs = files.json(CONFIG, required=True), target.model.spec
    if is_assistant(config):
        return read_assistant_spec(config, theirs)
    spec = mtp_spec(read_spec(config))
    if not spec or not has_mtp(files, spec):
        raise Unsupported("the model's files hold no layer for multi-token prediction")
    made_for = spec.taps[0], spec.hidden, spec.vocabulary
    if made_for != (target.layers, target.hidden, target.vocabulary):
        raise Unsupported("it is for {} layers, {} wide, and {} tokens".format(*made_for))
    return spec

"""A block drafter's files, checked against the target that it is to draft for."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from forerun.errors import InputError, ModelError, Unsupported
from forerun.models.dflash import BlockDrafterSpec, read_block_drafter_spec
from forerun.models.spec import ModelSpec
from forerun.weights.checkpoint import CONFIG
from forerun.weights.packed.layout import PRECISIONS, BlockDrafterLayout
from forerun.weights.safetensors.folder import Folder
from forerun.weights.safetensors.head_checkpoint import DrafterTarget, output_token_ids
from forerun.weights.safetensors.safetensors_reader import SafetensorsReader
from forerun.weights.safetensors.transformers_names import block_tensor_names

# Embeddings are padded to a round size. Qwen2.5's largest has 399 rows beyond its tokenizer.
_MAX_VOCABULARY_PADDING = 1024  # rows
_UNPACKED_TENSORS = ("d2t", "t2d", "verifier_lm_head.weight", "verifier_norm.weight")


class BlockDrafterCheckpoint:
    """A block drafter's folder, as a `Packable`.

    The config is checked before the weights are downloaded. `tokens` returns the size of the
    target's tokenizer.
    """

    def __init__(self, folder: Folder, target: DrafterTarget, tokens: Callable[[], int]) -> None:
        self.name, self.identity, self.revision = folder.name, folder.identity, folder.revision
        self._folder, self._target = folder, target
        try:
            spec = read_block_drafter_spec(folder.json(CONFIG, required=True))
        except Unsupported as error:
            raise self._unsupported(str(error)) from None
        except InputError as error:
            raise ModelError(f"{self.name}, {CONFIG}: {error}") from None
        self._check_fit(spec, tokens)
        names = block_tensor_names(spec)
        self._reader = SafetensorsReader(self.name, folder.weight_files(), spec, names)
        # An LM head with a reduced vocabulary cannot be borrowed from the target.
        borrowable = ("embedding", "head") if spec.outputs == spec.vocabulary else ("embedding",)
        borrowed = tuple(
            role for role in borrowable if f"{names[role][0].name}.weight" not in self._reader
        )
        if borrowed and spec.hidden != target.hidden:
            raise self._mismatch(
                f"has no {names[borrowed[0]][0].name}, and is not as wide as the target's"
            )
        if "embedding" in borrowed and spec.mask_token >= target.vocabulary:
            raise self._mismatch(f"has the mask_token_id {spec.mask_token}, which the target lacks")
        self.spec = replace(spec, borrowed=borrowed)
        self._check_tensors()
        self.token_ids = output_token_ids(self._reader, spec, self._mismatch)

    def weight_files(self) -> list[Path]:
        return self._folder.weight_files()

    def weights(self, spec: ModelSpec) -> SafetensorsReader:
        return self._reader

    def _check_fit(self, spec: BlockDrafterSpec, tokens: Callable[[], int]) -> None:
        _, _, layers, hidden, vocabulary = self._target
        if spec.target_hidden != hidden:
            raise self._mismatch(f"reads states of {spec.target_hidden} values, not {hidden}")
        if (
            spec.vocabulary != vocabulary
            and not 0 <= spec.vocabulary - tokens() < _MAX_VOCABULARY_PADDING
        ):
            raise self._mismatch(f"knows {spec.vocabulary} tokens, not {vocabulary}")
        if spec.target_layers and spec.target_layers != layers:
            raise self._mismatch(f"was made for {spec.target_layers} layers, not {layers}")
        if max(spec.taps) >= layers:
            raise self._mismatch(
                f"reads the output of layer {max(spec.taps) - 1}, and only those of layers up to "
                f"{layers - 2} can be read"
            )

    def _check_tensors(self) -> None:
        """Checks the tensors. An unknown one marks a variant that would draft badly without it."""
        tensors = BlockDrafterLayout(self.spec, PRECISIONS["bf16"]).distinct_tensors
        self._reader.check_tensors(tensors)
        known = {*_UNPACKED_TENSORS, *(self._reader.locate(tensor).name for tensor in tensors)}
        if unknown := sorted(set(self._reader) - known):
            raise self._unsupported(f"the tensor {unknown[0]!r:.80}")

    def _unsupported(self, feature: str) -> ModelError:
        return ModelError(
            f"{self.name}: {feature} is not supported in a block drafter; use plain DFlash or "
            "DSpark, as z-lab, DeepSpec or speculators store them"
        )

    def _mismatch(self, reason: str) -> ModelError:
        return ModelError(
            f"the block drafter {self.name} does not fit {self._target.checkpoint.name}: it "
            f"{reason}; use the model that it was made for, or another --draft"
        )

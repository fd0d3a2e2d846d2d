"""A block drafter's files, checked against the target that it is to draft for."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from forerun.errors import InputError, ModelError, Unsupported
from forerun.models.dflash import BlockDrafterSpec, read_block_drafter_spec
from forerun.models.spec import ModelSpec, text_config
from forerun.utils.arrays import Floats
from forerun.weights.checkpoint import CONFIG, Checkpoint
from forerun.weights.locator import interleaved_rows
from forerun.weights.packed.layout import PRECISIONS, BlockDrafterLayout, Layout, Tensor
from forerun.weights.safetensors.folder import Folder
from forerun.weights.safetensors.head_checkpoint import (
    TABLES,
    DrafterTarget,
    borrowed_tables,
    output_token_ids,
)
from forerun.weights.safetensors.safetensors_reader import SafetensorsReader
from forerun.weights.safetensors.transformers_names import block_tensor_names
from forerun.weights.tensor_reader import TensorReader

# Embeddings are padded to a round size. Qwen2.5's largest has 399 rows beyond its tokenizer.
_MAX_VOCABULARY_PADDING = 1024  # rows
_UNPACKED_TENSORS = ("d2t", "t2d", "verifier_lm_head.weight", "verifier_norm.weight")
_ROTATED_ROLES = {"query", "key", "query_norm", "key_norm"}


def _unsupported(name: str, feature: str) -> ModelError:
    return ModelError(
        f"{name}: {feature} is not supported in a block drafter; use plain DFlash, DFlash 2 or "
        "DSpark, as their makers store them"
    )


class _FolderReader(SafetensorsReader):
    """Reads a block drafter's safetensors, and undoes any interleaving of RoPE pairs."""

    def __init__(self, folder: Folder, spec: BlockDrafterSpec) -> None:
        super().__init__(folder.name, folder.weight_files(), spec, block_tensor_names(spec))
        self._is_interleaved = spec.interleaved_rope

    def check(self, layout: Layout) -> None:
        """An unknown tensor marks a variant that would draft badly without it."""
        self.check_tensors(tensors := layout.distinct_tensors)
        known = {*_UNPACKED_TENSORS, *(self.locate(tensor).name for tensor in tensors)}
        if unknown := sorted(set(self) - known):
            raise _unsupported(self._name, f"the tensor {unknown[0]!r:.80}")

    def rows(self, tensor: Tensor, start: int, end: int) -> Floats:
        if not (self._is_interleaved and _ROTATED_ROLES & set(tensor.role.split("."))):
            return super().rows(tensor, start, end)
        order = interleaved_rows(np.arange(start, end), self._spec.head_dim)
        first = int(order.min())
        return super().rows(tensor, first, int(order.max()) + 1)[order - first]


class BlockDrafterCheckpoint:
    """A block drafter's folder or GGUF file, as a `Packable`.

    A folder's config is checked before the weights are downloaded. `tokens` returns the size of the
    target's tokenizer.
    """

    def __init__(self, files: Checkpoint, target: DrafterTarget, tokens: Callable[[], int]) -> None:
        self.name, self.identity, self.revision = files.name, files.identity, files.revision
        self._files, self._target = files, target
        try:
            spec = read_block_drafter_spec(files.json(CONFIG, required=True))
        except Unsupported as error:
            raise _unsupported(self.name, str(error)) from None
        except InputError as error:
            raise ModelError(f"{self.name}, {CONFIG}: {error}") from None
        self._check_fit(spec, tokens)
        borrowed = borrowed_tables(self._open(spec), spec)
        if borrowed and spec.hidden != target.hidden:
            raise self._mismatch(
                f"has no {TABLES[borrowed[0]]}, and is not as wide as the target's"
            )
        if "embedding" in borrowed and spec.mask_token >= target.vocabulary:
            raise self._mismatch(f"has the mask_token_id {spec.mask_token}, which the target lacks")
        family = str(text_config(target.checkpoint.json(CONFIG)).get("model_type"))
        if "embedding" in borrowed and spec.scales_as_target and family.startswith("gemma"):
            spec = replace(spec, scales=spec.scales._replace(embedding=spec.hidden**0.5))
        self.spec = replace(spec, borrowed=borrowed)
        self._reader = reader = self._open(self.spec)
        reader.check(BlockDrafterLayout(self.spec, PRECISIONS["bf16"]))
        self.token_ids = (
            output_token_ids(reader, spec, self._mismatch)
            if isinstance(reader, _FolderReader)
            else np.arange(spec.vocabulary)
        )

    def weight_files(self) -> list[Path]:
        return self._files.weight_files()

    def weights(self, spec: ModelSpec) -> TensorReader:
        return self._reader

    def _open(self, spec: BlockDrafterSpec) -> TensorReader:
        files = self._files
        return _FolderReader(files, spec) if isinstance(files, Folder) else files.weights(spec)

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

    def _mismatch(self, reason: str) -> ModelError:
        return ModelError(
            f"the block drafter {self.name} does not fit {self._target.checkpoint.name}: it "
            f"{reason}; use the model that it was made for, or another --draft"
        )

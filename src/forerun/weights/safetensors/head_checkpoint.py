"""A draft head's files, checked against the target that it is to draft for."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.errors import InputError, ModelError, Unsupported
from forerun.models.eagle3 import TAPS_KEY, DraftHeadSpec, read_draft_head_spec
from forerun.models.spec import ModelSpec
from forerun.utils.arrays import Floats
from forerun.utils.checks import is_integer
from forerun.weights.checkpoint import CONFIG, FREQUENT, Checkpoint
from forerun.weights.packed.layout import Layout, Tensor
from forerun.weights.safetensors.folder import Folder
from forerun.weights.safetensors.safetensors_reader import SafetensorsReader
from forerun.weights.safetensors.transformers_names import (
    SPECFORGE_PREFIX,
    SPECULATORS_PREFIX,
    head_tensor_names,
)
from forerun.weights.tensor_reader import TensorReader


class DrafterTarget(NamedTuple):
    """The target that a draft head or block drafter has to fit."""

    checkpoint: Checkpoint
    spec: ModelSpec | None  # None unless the native backend can read the target's embedding
    layers: int
    hidden: int
    vocabulary: int


def output_token_ids(
    reader: SafetensorsReader, spec: DraftHeadSpec, mismatch: Callable[[str], ModelError]
) -> NDArray[np.int64]:
    """The target's token id for each output of a drafter's LM head."""
    shifted = spec.outputs != spec.vocabulary or "d2t" in reader
    # d2t is read first, so that a wrong size in the config fails before anything is allocated.
    shifts = reader.integers("d2t", spec.outputs) if shifted else 0
    ids = np.arange(spec.outputs) + shifts
    if ids.min() < 0 or ids.max() >= spec.vocabulary:
        raise mismatch("has a d2t that leads outside the vocabulary")
    return ids


class DraftHeadCheckpoint:
    """A draft head's folder, as a `Packable`. Uses the target's embedding if it has none."""

    # Without a revision, packed weights are keyed by file times. Some files may be the target's.
    revision: str | None = None

    def __init__(self, folder: Folder, target: DrafterTarget) -> None:
        name, (_, target_spec, layers, hidden, vocabulary) = folder.name, target
        self.name, self.checkpoint, self._target = name, folder, target
        self.identity = self.checkpoint.identity
        try:
            spec = self.spec = read_draft_head_spec(
                self.checkpoint.json(CONFIG, required=True), layers
            )
        except Unsupported as error:
            raise ModelError(
                f"{name}: {error} is not supported in a head; use an EAGLE-3 head of one layer"
            ) from None
        except InputError as error:
            raise ModelError(f"{name}, {CONFIG}: {error}") from None
        if spec.target_hidden != hidden:
            raise self._mismatch(f"reads states of {spec.target_hidden} values, not {hidden}")
        if spec.vocabulary != vocabulary:
            raise self._mismatch(f"knows {spec.vocabulary} tokens, not {vocabulary}")
        if max(spec.taps) >= layers:
            raise self._mismatch(f"reads layer {max(spec.taps)} ({TAPS_KEY}), of 0 to {layers - 1}")
        self._borrows_embedding = "embed_tokens.weight" not in self._reader
        if self._borrows_embedding and (not target_spec or spec.hidden != hidden):
            raise self._mismatch("has no embed_tokens, and cannot use the target's")

        self._read_outputs()

    def _read_outputs(self) -> None:
        """Sets `token_ids`, the target's id for each output, with the `frequent` ones first."""
        spec = self.spec
        ids = output_token_ids(self._reader, spec, self._mismatch)
        listed = self.checkpoint.json(FREQUENT).get("tokens", [])
        if not isinstance(listed, list) or not all(map(is_integer, listed)):
            raise self.checkpoint.damaged(FREQUENT, "its tokens must be a list of ids")
        rare = ~np.isin(ids, [token for token in listed if 0 <= token < spec.vocabulary])
        self._order = rare.argsort(kind="stable")
        self.token_ids: NDArray[np.int64] = ids[self._order]
        self.frequent = int((~rare).sum()) or spec.outputs

    def weight_files(self) -> list[Path]:
        """Every file that the packed weights depend on."""
        borrowed = self._target.checkpoint.weight_files() if self._borrows_embedding else []
        return [*self.checkpoint.weight_files(), *self.checkpoint.folder.glob(FREQUENT), *borrowed]

    def weights(self, spec: ModelSpec) -> TensorReader:
        target = self._target
        lender = (
            target.checkpoint.weights(target.spec)
            if self._borrows_embedding and target.spec
            else None
        )
        return _DraftHeadReader(self._reader, lender, self._order)

    @cached_property
    def _reader(self) -> SafetensorsReader:
        files = self.checkpoint.weight_files()
        for prefix in (SPECFORGE_PREFIX, SPECULATORS_PREFIX):
            reader = SafetensorsReader(
                self.name, files, self.spec, head_tensor_names(self.spec, prefix)
            )
            if f"{prefix}.hidden_norm.weight" in reader:
                break
        return reader

    def _mismatch(self, reason: str) -> ModelError:
        return ModelError(
            f"the head {self.name} does not fit {self._target.checkpoint.name}: it {reason}; use "
            "the model that it was made for, or make one for this model with forerun train"
        )


class _DraftHeadReader:
    """Reads a draft head, with its LM head's rows in `order` and any embedding from `lender`."""

    def __init__(
        self, own: SafetensorsReader, lender: TensorReader | None, order: NDArray[np.intp]
    ) -> None:
        self._own, self._lender, self._order = own, lender, order
        self._outputs: Floats | None = None

    def check(self, layout: Layout) -> None:
        self._own.check_tensors(
            t for t in layout.distinct_tensors if self._reader_for(t) is self._own
        )

    def rows(self, tensor: Tensor, start: int, end: int) -> Floats:
        if tensor.role != "head":
            return self._reader_for(tensor).rows(tensor, start, end)
        if self._outputs is None:
            self._outputs = self._own.rows(tensor, 0, len(self._order))
        return self._outputs[self._order[start:end]]

    def quantised_blocks(self, tensor: Tensor, start: int, end: int) -> None:
        return None

    def holds(self, tensor: Tensor) -> bool:
        return self._reader_for(tensor).holds(tensor)

    def tensor_error(self, tensor: Tensor, problem: str) -> ModelError:
        return self._reader_for(tensor).tensor_error(tensor, problem)

    def _reader_for(self, tensor: Tensor) -> TensorReader:
        return self._lender if self._lender and tensor.role == "embedding" else self._own

"""A draft head's files, checked against the target that it is to draft for."""

from collections.abc import Callable
from dataclasses import replace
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

TABLES = {"embedding": "embed_tokens", "head": "lm_head"}  # with their names in safetensors


class DrafterTarget(NamedTuple):
    """The target that a draft head or block drafter has to fit."""

    checkpoint: Checkpoint
    spec: ModelSpec | None  # None unless the native backend can read the target's embedding
    layers: int
    hidden: int
    vocabulary: int


def borrowed_tables(reader: TensorReader, spec: DraftHeadSpec) -> tuple[str, ...]:
    """The tables that a drafter's files lack. An LM head with a cut vocabulary cannot be one."""
    roles = TABLES if spec.outputs == spec.vocabulary else ["embedding"]
    return tuple(role for role in roles if not reader.holds(Tensor(role, (), None, 0, 0)))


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
    """A draft head's folder, as a `Packable`. It borrows any table that it lacks."""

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
        if (last := max(spec.taps) - 1) > layers:
            raise self._mismatch(f"reads layer {last} ({TAPS_KEY}), of 0 to {layers}")
        self._borrowed = borrowed_tables(self._reader, spec)
        if self._borrowed and (not target_spec or spec.hidden != hidden):
            raise self._mismatch(f"has no {TABLES[self._borrowed[0]]}, and cannot use the target's")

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
        borrowed = self._target.checkpoint.weight_files() if self._borrowed else []
        return [*self.checkpoint.weight_files(), *self.checkpoint.folder.glob(FREQUENT), *borrowed]

    def weights(self, spec: ModelSpec) -> TensorReader:
        files, theirs = self._target.checkpoint, self._target.spec
        if not (self._borrowed and theirs):
            return _DraftHeadReader(self._reader, {}, self._order)
        lender, is_tied = files.weights(theirs), theirs.tied_embedding
        lent = {role: (lender, "embedding" if is_tied else role) for role in self._borrowed}
        return _DraftHeadReader(self._reader, lent, self._order)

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
    """Reads a draft head, with its LM head's rows in `order`.

    `lent` has the reader of each borrowed table, and the table's role there.
    """

    def __init__(
        self,
        own: SafetensorsReader,
        lent: dict[str, tuple[TensorReader, str]],
        order: NDArray[np.intp],
    ) -> None:
        self._own, self._lent, self._order = own, lent, order
        self._outputs: Floats | None = None

    def check(self, layout: Layout) -> None:
        self._own.check_tensors(t for t in layout.distinct_tensors if t.role not in self._lent)

    def rows(self, tensor: Tensor, start: int, end: int) -> Floats:
        reader, stored = self._source(tensor)
        if tensor.role != "head":
            return reader.rows(stored, start, end)
        if self._outputs is None:
            self._outputs = reader.rows(stored, 0, len(self._order))
        return self._outputs[self._order[start:end]]

    def quantised_blocks(self, tensor: Tensor, start: int, end: int) -> None:
        return None

    def holds(self, tensor: Tensor) -> bool:
        reader, stored = self._source(tensor)
        return reader.holds(stored)

    def tensor_error(self, tensor: Tensor, problem: str) -> ModelError:
        reader, stored = self._source(tensor)
        return reader.tensor_error(stored, problem)

    def _source(self, tensor: Tensor) -> tuple[TensorReader, Tensor]:
        reader, role = self._lent.get(tensor.role, (self._own, tensor.role))
        return reader, replace(tensor, role=role)

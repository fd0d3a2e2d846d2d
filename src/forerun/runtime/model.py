"""Everything about a model but its weights."""

import itertools
import logging
import os
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

from forerun.chat.templates.encoder import ChatEncoder
from forerun.errors import InputError, ModelError, Unsupported
from forerun.models.dflash import is_block_drafter
from forerun.models.eagle3 import is_draft_head
from forerun.models.families import FAMILIES
from forerun.models.own_drafters import is_assistant
from forerun.models.spec import ModelSpec, read_spec, text_config
from forerun.models.unrunnable import check_is_runnable
from forerun.sampling.generation_config import model_defaults, suppressed_tokens, unapplied_keys
from forerun.sampling.params import SamplingParams
from forerun.text.byte_codec import ByteCodec
from forerun.text.tokenizer import Tokenizer
from forerun.text.transcoder import Dialect, Transcoder
from forerun.text.turn_markers import TurnMarkers
from forerun.utils.checks import is_integer
from forerun.weights.checkpoint import CONFIG, GENERATION_CONFIG, TOKENIZER, Checkpoint
from forerun.weights.gguf.gguf_checkpoint import GgufCheckpoint
from forerun.weights.location import Location, locate
from forerun.weights.pooling_config import read_pooling
from forerun.weights.safetensors.folder import Folder

# Copying a tokenizer takes memory for every id up to its highest, used or not.
_HIGHEST_ID = 1 << 22

_Setting = TypeVar("_Setting")
_log = logging.getLogger("forerun")


def open_checkpoint(model: str | Location) -> Checkpoint:
    """Opens a model on the hub, a folder or a GGUF file."""
    location = locate(model) if isinstance(model, str) else model
    return GgufCheckpoint(location) if location.gguf_files else Folder(location)


def drafter_kind(checkpoint: Checkpoint, config: dict[str, Any]) -> str | None:
    """What kind of drafter a checkpoint is, for messages. None if it is a whole model."""
    if isinstance(checkpoint, GgufCheckpoint) and checkpoint.is_only_mtp:
        return "a layer for multi-token prediction"
    if is_assistant(config):
        return "an assistant"
    return (
        "a block drafter"
        if is_block_drafter(config)
        else "a head"
        if is_draft_head(config)
        else None
    )


def _is_readable(method: object, config: dict[str, Any]) -> bool:
    match method:
        case {"transform_config": transforms} if transforms:  # rotations, to be undone as it runs
            return False
        case {"weight_block_size": list(sides)} if not all(
            is_integer(side) and side.bit_count() == 1 for side in sides
        ):
            return False
        case {"quant_method": "fp8" | "fbgemm_fp8"}:
            return True
        case {"quant_method": "compressed-tensors", "format": "float-quantized"}:
            return True
        case {"quant_method": "mxfp4"}:
            return config.get("model_type") == "gpt_oss"
    return False


class Model:
    """A checkpoint's config, description and tokenizer.

    `not_native` says what keeps the native backend from running it, if anything does.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.name = checkpoint, checkpoint.name
        self.is_gguf = isinstance(checkpoint, GgufCheckpoint)
        self.config = self.checkpoint.json(CONFIG, required=True)
        self.not_native: str | None = None
        where = "its header" if self.is_gguf else CONFIG
        if kind := drafter_kind(checkpoint, self.config):
            raise ModelError(f"{self.name} is {kind}, which can only draft; give it to --draft")
        method = self.config.get("quantization_config")
        self.is_quantised = bool(method)
        if method and not _is_readable(method, self.config):
            raise ModelError(
                f"{self.name}: of quantised checkpoints, only FP8 and gpt-oss's MXFP4 are "
                "supported; use the original weights, or a GGUF file"
            )
        try:
            self._spec = read_spec(self.config)
        except Unsupported as error:
            self.not_native = str(error)
            if str(text_config(self.config).get("model_type")) not in FAMILIES:
                check_is_runnable(self.name, self.config)
        except InputError as error:
            raise ModelError(f"{self.name}, {where}: {error}") from None
        self._generation = self.checkpoint.json(GENERATION_CONFIG)
        self.pooling = read_pooling(checkpoint)
        if self.pooling and (self.not_native or self.config.get("is_causal") is False):
            raise ModelError(
                f"{self.name}: {self.not_native or 'attention to later tokens'} is not supported "
                "in an embedding model; use a causal one such as Qwen/Qwen3-Embedding-0.6B"
            )
        if self.pooling and not self.is_gguf:  # its LM head is not needed, and may be missing
            self._spec = replace(self._spec, tied_embedding=True)

    @classmethod
    def open(cls, name: str | os.PathLike[str]) -> "Model":
        return cls(open_checkpoint(os.fspath(name)))

    @property
    def spec(self) -> ModelSpec:
        if self.not_native:
            fix = "use its safetensors checkpoint" if self.is_gguf else "use --backend torch"
            fix = "use its original weights" if self.is_quantised else fix
            raise ModelError(
                f"{self.name}: {self.not_native} is not supported by the native backend; "
                f"{fix}, with forerun[torch] installed"
            )
        return self._spec

    @cached_property
    def unparsed_tokenizer(self) -> Tokenizer:
        return Tokenizer(self.checkpoint)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = self.unparsed_tokenizer
        try:
            _ = tokenizer.core
        except BaseException as error:
            # A panic in the library's Rust is no Exception, and its class cannot be imported.
            if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
                raise
            raise self.checkpoint.damaged(TOKENIZER, error) from None
        if (highest := max(tokenizer.vocabulary.values(), default=0)) > _HIGHEST_ID:
            raise self.checkpoint.damaged(TOKENIZER, f"it has a token with the id {highest}")
        return tokenizer

    @cached_property
    def encoder(self) -> ChatEncoder:
        return ChatEncoder(self.tokenizer, self.checkpoint)

    def use_template(self, source: str) -> None:
        """Replaces the chat template, and tries the new one before any weights are read."""
        self.encoder = ChatEncoder(self.tokenizer, self.checkpoint, source)
        if not self.encoder.renders_user_message():
            raise InputError("--chat-template shows no message; it has to loop over `messages`")

    def sampling_defaults(self) -> SamplingParams:
        if unapplied := unapplied_keys(self._generation):
            _log.warning(
                "%s asks for %s, which Forerun does not apply", self.name, ", ".join(unapplied)
            )
        return self._from_generation_config(model_defaults)

    def suppressed_tokens(self) -> frozenset[int]:
        return self._from_generation_config(suppressed_tokens)

    def _from_generation_config(self, read: Callable[[dict[str, Any]], _Setting]) -> _Setting:
        try:
            return read(self._generation)
        except InputError as error:
            raise ModelError(f"{self.name}, {GENERATION_CONFIG}: {error}") from None

    def end_tokens(self) -> frozenset[int]:
        ends = [self.tokenizer.end_token]
        for config in (self.config, text_config(self.config), self._generation):
            given = config.get("eos_token_id")
            ends += given if isinstance(given, list) else [given]
        return frozenset(token for token in ends if token is not None and is_integer(token))

    def transcoder_for(self, target: "Model") -> Transcoder | None:
        """Maps this draft model's tokens to the target's. None if they share a vocabulary."""
        return None if self._has_tokens_of(target) else Transcoder(target.dialect, self.dialect)

    @cached_property
    def dialect(self) -> Dialect:
        codec, encoder = ByteCodec(self.tokenizer), self.encoder
        start = itertools.takewhile(codec.controls.__contains__, self.tokenizer.encode("a"))
        turns = TurnMarkers(codec, encoder.encode if encoder.template else None, list(start))
        return Dialect(codec, turns, self.end_tokens())

    def _has_tokens_of(self, target: "Model") -> bool:
        """Whether the vocabularies match. Special tokens may differ: that only costs a guess."""
        if self.unparsed_tokenizer.definition == target.unparsed_tokenizer.definition:
            return True
        ours, theirs = self.tokenizer, target.tokenizer
        # The first test spares reading two vocabularies that plainly differ.
        sample = range(
            0, min(ours.core.get_vocab_size(False), theirs.core.get_vocab_size(False)), 97
        )
        markers = ours.added_ids | theirs.added_ids
        return all(
            id in markers or ours.core.id_to_token(id) == theirs.core.id_to_token(id)
            for id in sample
        ) and all(id in markers for _, id in ours.vocabulary.items() ^ theirs.vocabulary.items())

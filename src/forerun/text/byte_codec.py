"""Converts between tokens and raw bytes, which are all that two tokenizers have in common."""

import itertools
import json
import re
from collections.abc import Iterable
from typing import Any

import tokenizers

from forerun.errors import InputError, ModelError
from forerun.text.tokenizer import Tokenizer, token_ids

# Byte-level BPE spells a printable byte as itself, and the others in their order from U+0100 on.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_TO_LETTERS = {byte: 256 + index for index, byte in enumerate(_UNPRINTABLE)}
_FROM_LETTERS = {letter: byte for byte, letter in _TO_LETTERS.items()}
_BYTE_FALLBACK = re.compile("<0x([0-9A-F]{2})>")
_STRAY_BYTES = re.compile("([\udc80-\udcff]+)")  # bytes of incomplete characters


class ByteCodec:
    """Converts between tokens and bytes, which may begin or end mid-word or mid-character.

    Encoding adds no prefix space, and never yields a control token.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        core = tokenizer.core
        if not isinstance(core.model, tokenizers.models.BPE | tokenizers.models.Unigram):
            raise ModelError(
                f"the tokens of {tokenizer.name} ({type(core.model).__name__}) do not spell their "
                "text, so it pairs only with a model of the very same tokenizer; use such a "
                "drafter, or --draft lookup"
            )
        self._name, self.controls = tokenizer.name, tokenizer.control_spellings
        steps = tokenizers.Tokenizer(tokenizers.models.BPE())
        steps.normalizer, steps.pre_tokenizer = core.normalizer, core.pre_tokenizer
        steps.decoder = core.decoder
        self._byte_level = '"ByteLevel"' in steps.to_str()
        steps = tokenizers.Tokenizer.from_str(
            json.dumps(json.loads(steps.to_str(), object_hook=_without_prefix))
        )
        self._core = tokenizers.Tokenizer(core.model)  # shared, not copied
        self._core.normalizer, self._core.pre_tokenizer = steps.normalizer, steps.pre_tokenizer
        added = core.get_added_tokens_decoder()
        plain = {id: token.content for id, token in added.items() if not token.special}
        self._core.add_tokens(
            [tokenizers.AddedToken(text, normalized=False) for text in plain.values()]
        )
        self._ids = {self._core.token_to_id(text): id for id, text in plain.items()}
        self._spellings = dict.fromkeys(self.controls, b"")
        self._spellings |= {id: text.encode() for id, text in plain.items()}

    def spelling(self, token: int) -> bytes:
        """A token's bytes. Empty for a control token or padding."""
        if (known := self._spellings.get(token)) is None:
            known = self._spellings[token] = self._piece_bytes(
                self._core.model.id_to_token(token) or ""
            )
        return known

    def decode(self, tokens: Iterable[int]) -> bytes:
        return b"".join(map(self.spelling, tokens))

    def encode(self, data: bytes) -> list[int]:
        """Tokenises bytes, dropping any that the vocabulary cannot represent."""
        pieces = _STRAY_BYTES.split(data.decode(errors="surrogateescape"))
        ids: list[int] = []
        for text, strays in itertools.zip_longest(pieces[::2], pieces[1::2]):
            ids += self._encode_text(text) if text else ()
            ids += self._encode_strays(strays.encode(errors="surrogateescape")) if strays else ()
        return ids

    def _encode_text(self, text: str) -> list[int]:
        try:
            ids = token_ids(self._core, text, False, self._name)
        except InputError:
            return []
        return list(map(self._ids.get, ids, ids))

    def _encode_strays(self, data: bytes) -> list[int]:
        model = self._core.model
        if self._byte_level:
            return [
                token.id for token in model.tokenize(data.decode("latin-1").translate(_TO_LETTERS))
            ]
        return [id for byte in data if (id := model.token_to_id(f"<0x{byte:02X}>")) is not None]

    def _piece_bytes(self, piece: str) -> bytes:
        if self._byte_level:
            return piece.translate(_FROM_LETTERS).encode("latin-1", "ignore")
        if found := _BYTE_FALLBACK.fullmatch(piece):
            return bytes.fromhex(found[1])
        return piece.replace("▁", " ").encode()


def _without_prefix(step: dict[str, Any]) -> dict[str, Any]:
    """A step of a tokenizer's pipeline, changed so that it adds or strips no prefix space."""
    if step.get("type") in ("Prepend", "Strip"):
        return {"type": "Sequence", "normalizers": [], "decoders": []}
    changes = {"add_prefix_space": False, "prepend_scheme": "never"}
    return {key: changes.get(key, value) for key, value in step.items()}

"""A checkpoint's tokenizer."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import tokenizers

from forerun.errors import InputError
from forerun.utils.checks import check_text
from forerun.utils.portable import Portable
from forerun.weights.checkpoint import SPECIAL_TOKENS, TOKENIZER, TOKENIZER_CONFIG, Checkpoint

# Longer texts are tokenised in a way that lets other threads run meanwhile.
_MAX_BLOCKING_CHARS = 10_000


class Tokenizer(Portable):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.name = checkpoint.name
        self.definition = checkpoint.text(TOKENIZER, required=True) or ""
        settings = checkpoint.json(TOKENIZER_CONFIG)
        self.named_tokens = _named_tokens(checkpoint.json(SPECIAL_TOKENS) | settings)

    @cached_property
    def core(self) -> tokenizers.Tokenizer:
        """Parsed on first use, so that another process can be doing the same meanwhile."""
        core = tokenizers.Tokenizer.from_str(self.definition)
        core.no_padding()
        core.no_truncation()
        return core

    @property
    def end_token(self) -> int | None:
        text = self.named_tokens.get("eos_token")
        return self.core.token_to_id(text) if text else None

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return self.core.get_vocab()

    @cached_property
    def added_ids(self) -> set[int]:
        return set(self.core.get_added_tokens_decoder())

    @cached_property
    def max_token_length(self) -> int:
        return max(map(len, self.vocabulary), default=1)

    def preload(self) -> None:
        """Builds the cached properties that would otherwise be built on first use."""
        _ = self.max_token_length, self.control_spellings

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Tokenises text. Text that spells a control token becomes that token."""
        ids = self._encode(check_text("the prompt", text), add_special_tokens)
        return ids[add_special_tokens and self._repeats_bos(ids) :]

    def offsets(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The character offset of each token of `encode`. Inserted tokens have zero width."""
        encoding = self.core.encode(text, add_special_tokens=add_special_tokens)
        starts, reached = [], 0
        for start, end in encoding.offsets:
            # Some tokenizers leave a token's leading space out of its span.
            starts.append(min(start, reached) if end else reached)
            reached = max(reached, end)
        return starts[add_special_tokens and self._repeats_bos(encoding.ids) :]

    def decode(self, ids: Sequence[int], keep_special: bool = False) -> str:
        return self.core.decode(list(ids), skip_special_tokens=not keep_special)

    @cached_property
    def control_spellings(self) -> dict[int, str]:
        added = self.core.get_added_tokens_decoder()
        return {id: token.content for id, token in added.items() if token.special}

    def _repeats_bos(self, ids: Sequence[int]) -> bool:
        """Whether BOS is doubled, because the text spelt it and the tokenizer also added it."""
        if len(ids) < 2 or ids[0] != ids[1]:
            return False
        plain, marked = (self._encode("a", add)[:1] for add in (False, True))
        return marked == [ids[0]] != plain

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return token_ids(self.core, text, add_special_tokens, self.name)


def token_ids(
    core: tokenizers.Tokenizer, text: str, add_special_tokens: bool, name: str
) -> list[int]:
    """Tokenises text, raising InputError on failure. `name` is the model's, for the message."""
    try:
        if len(text) > _MAX_BLOCKING_CHARS:
            return core.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return core.encode(text, add_special_tokens=add_special_tokens).ids
    except Exception as error:  # such as a word outside a vocabulary that has no unknown token
        raise InputError(f"the tokenizer of {name} cannot encode this: {error}") from None


def _named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """Entries such as eos_token, which are either text or an object with the text as content."""
    named = {}
    for key, value in settings.items():
        text = value.get("content") if isinstance(value, dict) else value
        if key.endswith("_token") and isinstance(text, str):
            named[key] = text
    return named

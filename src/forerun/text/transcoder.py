"""Converts between a target's tokens and those of a draft model with another tokenizer."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from forerun.text.byte_codec import ByteCodec
from forerun.text.turn_markers import TurnMarkers


class Dialect(NamedTuple):
    """One model's way of writing text: its tokenizer, turn markers and end tokens."""

    codec: ByteCodec
    turns: TurnMarkers
    end_tokens: Collection[int]

    @property
    def end_token(self) -> int | None:
        turn_end = self.turns.turn_end
        return turn_end if turn_end in self.end_tokens else min(self.end_tokens, default=None)


class Transcoder:
    """Converts text by way of bytes and turns. Each model keeps its control tokens and template."""

    def __init__(self, target: Dialect, drafter: Dialect) -> None:
        self.target, self.drafter = target, drafter

    def convert_prompt(self, tokens: Sequence[int]) -> tuple[list[int], bytes]:
        """Converts a target's prompt to the drafter's format: tokens, and then trailing bytes."""
        prefix, rest = self.drafter.turns.write(self.target.turns.read(tokens))
        return prefix or [self.drafter.end_token or 0], rest

    def encode_unfinished(self, text: bytes) -> list[int]:
        """The drafter's tokens for a text that will be continued."""
        encode = self.drafter.codec.encode
        # Many tokenizers split line breaks in another way when a word follows them.
        if text.endswith(b"\n") and (tokens := encode(text + b"a"))[-1:] == encode(b"a"):
            return tokens[:-1]
        return encode(text)

    def target_tokens_after(self, last: int, text: bytes) -> tuple[int, ...] | None:
        """The target's tokens for `text` after the token `last`. None if the two would merge."""
        codec = self.target.codec
        before = codec.spelling(last)
        tokens = codec.encode(before + text)
        if tokens[:1] == [last]:
            return tuple(tokens[1:])
        # If the tokenizer would never produce `last` itself, a merge cannot be detected.
        return None if codec.encode(before) == [last] else tuple(codec.encode(text))

"""Carries text between the tokens of a target and those of a draft model with another tokenizer."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from forerun.text.byte_codec import ByteCodec
from forerun.text.turn_markers import TurnMarkers


class Dialect(NamedTuple):
    """How one model writes."""

    codec: ByteCodec
    turns: TurnMarkers
    end_tokens: Collection[int]

    @property
    def end_token(self) -> int | None:
        usual = self.turns.turn_end
        return usual if usual in self.end_tokens else min(self.end_tokens, default=None)


class Transcoder:
    """The two share bytes and turns. Control tokens and templates are each one's own."""

    def __init__(self, target: Dialect, drafter: Dialect) -> None:
        self.target, self.drafter = target, drafter

    def opening(self, tokens: Sequence[int]) -> tuple[list[int], bytes]:
        """A text of the target's as the drafter would have it: some tokens, and then bytes."""
        known, rest = self.drafter.turns.write(self.target.turns.read(tokens))
        return known or [self.drafter.end_token or 0], rest

    def unfinished(self, text: bytes) -> list[int]:
        """The drafter's tokens for a text that goes on."""
        encode = self.drafter.codec.encode
        # Many tokenizers split line breaks in another way when a word follows them.
        if text.endswith(b"\n") and (tokens := encode(text + b"a"))[-1:] == encode(b"a"):
            return tokens[:-1]
        return encode(text)

    def cut(self, last: int, text: bytes) -> tuple[int, ...] | None:
        """The target's tokens for a text after its token `last`. None if they would have merged."""
        codec = self.target.codec
        before = codec.spelling(last)
        tokens = codec.encode(before + text)
        if tokens[:1] == [last]:
            return tuple(tokens[1:])
        # After a token that its tokenizer would not have made, there is no telling.
        return None if codec.encode(before) == [last] else tuple(codec.encode(text))

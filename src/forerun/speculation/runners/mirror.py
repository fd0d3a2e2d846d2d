"""A sequence in the tokens of a draft model that has another tokenizer."""

import re

from forerun.speculation.draft import Draft, TokenSequence
from forerun.text.transcoder import Transcoder

# More bytes may split the last word, or run of spaces or of marks, in another way.
_ONE_RUN = re.compile(rb"[A-Za-z\x80-\xff]+|\s+|[^\w\s\x80-\xff]+")
_MOST_UNSETTLED = 3
# Of the target's tokens, so that taking up a long prompt costs a few milliseconds.
_MOST_CARRIED = 4096
# Kept free in the model's context, for a round's guesses.
_ROOM_SHARE = 16


class Mirror:
    """The drafter's own tokens of a sequence's text.

    Only settled ones are in `sequence`, so nothing is ever taken back from the KV. The last few are
    the `tail`, which each round reads anew as the first nodes of its tree.
    """

    def __init__(self, original: TokenSequence, transcoder: Transcoder, context: int) -> None:
        self._original, self._transcoder = original, transcoder
        self._longest = context - context // _ROOM_SHARE
        self._seen = length = len(original.tokens)
        # The start moves in steps, so that a chat's next turn is mostly in the prefix cache.
        step = max(min(context // 2, _MOST_CARRIED) // 2, 1)
        start = max(-(-length // step) - 2, 0) * step
        tokens, text = transcoder.opening(original.tokens[start:])
        self.tail: list[int] = []
        tokens = (tokens + self._settle(text))[-max(context * 3 // 4, 1) :]
        prompt_length = max(len(tokens) - (length - original.prompt_length), 1)
        fresh = original.prompt_length - original.cached
        self.sequence = TokenSequence(
            id=original.id,
            tokens=tokens,
            prompt_length=prompt_length,
            sampler=original.sampler,
            end_tokens=frozenset(transcoder.drafter.end_tokens),
            draft_tokens=original.draft_tokens,
            cached=max(prompt_length - fresh, 0),
            scope=original.scope,
            uses_disk=original.storing_scope is not None,
        )

    @property
    def is_full(self) -> bool:
        return len(self.sequence.tokens) + len(self.tail) > self._longest

    def advance(self) -> list[int]:
        """Takes in what the target has added, and returns the tokens that this has settled."""
        transcoder, tokens = self._transcoder, self._original.tokens
        text = transcoder.drafter.codec.decode(self.tail)
        text += transcoder.target.codec.decode(tokens[self._seen :])
        self._seen = len(tokens)
        self.sequence.tokens += (settled := self._settle(text))
        return settled

    def empty_draft(self, draft: Draft) -> Draft:
        return Draft(self.sequence, draft.tokens_left, draft.max_kept)

    def _settle(self, text: bytes) -> list[int]:
        tokens, codec = self._transcoder.unfinished(text), self._transcoder.drafter.codec
        count = 1
        while count < _MOST_UNSETTLED and _ONE_RUN.fullmatch(
            codec.decode(tokens[-count - 1 : -count])[-1:] + codec.decode(tokens[-count:])
        ):
            count += 1
        self.tail = tokens[-count:]
        return tokens[:-count]

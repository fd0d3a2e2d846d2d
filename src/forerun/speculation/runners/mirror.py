"""A sequence in the tokens of a draft model that has another tokenizer."""

import re

from forerun.speculation.draft import Draft, TokenSequence
from forerun.text.transcoder import Transcoder

# A final word, or run of spaces or punctuation, may be tokenized differently when more follows.
_UNSETTLED_TEXT = re.compile(rb"[A-Za-z\x80-\xff]+|\s+|[^\w\s\x80-\xff]+")
_MAX_TAIL_TOKENS = 3  # each round reads them again
# Of the target's tokens, so that mirroring a long prompt costs only a few milliseconds.
_MAX_MIRRORED_TOKENS = 4096
_HEADROOM_DIVISOR = 16  # a 16th of the drafter's context is kept free for a round's guesses


class Mirror:
    """A sequence's text in the drafter's own tokens.

    `sequence` holds only *settled* tokens, which more text will not change, so nothing is ever
    taken back from the KV. The last few are the `tail`, which each round reads again as the first
    nodes of its tree.
    """

    def __init__(self, original: TokenSequence, transcoder: Transcoder, context: int) -> None:
        self._original, self._transcoder = original, transcoder
        self._max_length = context - context // _HEADROOM_DIVISOR
        self._seen = length = len(original.tokens)
        # The start moves in steps, so that a chat's next turn is mostly in the prefix cache.
        step = max(min(context // 2, _MAX_MIRRORED_TOKENS) // 2, 1)
        start = max(-(-length // step) - 2, 0) * step
        tokens, text = transcoder.convert_prompt(original.tokens[start:])
        self.tail: list[int] = []
        tokens = (tokens + self._settle(text))[-max(context * 3 // 4, 1) :]
        prompt_length = max(len(tokens) - (length - original.prompt_length), 1)
        uncached = original.prompt_length - original.cached
        self.sequence = TokenSequence(
            id=original.id,
            tokens=tokens,
            prompt_length=prompt_length,
            sampler=original.sampler,
            end_tokens=frozenset(transcoder.drafter.end_tokens),
            draft_tokens=original.draft_tokens,
            cached=max(prompt_length - uncached, 0),
            scope=original.scope,
            uses_disk=original.storing_scope is not None,
        )

    @property
    def is_full(self) -> bool:
        return len(self.sequence.tokens) + len(self.tail) > self._max_length

    def advance(self) -> list[int]:
        """Takes in the target's new tokens, and returns the drafter's tokens that have settled."""
        transcoder, tokens = self._transcoder, self._original.tokens
        text = transcoder.drafter.codec.decode(self.tail)
        text += transcoder.target.codec.decode(tokens[self._seen :])
        self._seen = len(tokens)
        self.sequence.tokens += (settled := self._settle(text))
        return settled

    def empty_draft(self, draft: Draft) -> Draft:
        return Draft(self.sequence, draft.tokens_left, draft.max_selected)

    def _settle(self, text: bytes) -> list[int]:
        """Tokenizes the text, keeps the unsettled end as `tail`, and returns the rest."""
        tokens, codec = self._transcoder.encode_unfinished(text), self._transcoder.drafter.codec
        count = 1
        while count < _MAX_TAIL_TOKENS and _UNSETTLED_TEXT.fullmatch(
            codec.decode(tokens[-count - 1 : -count])[-1:] + codec.decode(tokens[-count:])
        ):
            count += 1
        self.tail = tokens[-count:]
        return tokens[:-count]

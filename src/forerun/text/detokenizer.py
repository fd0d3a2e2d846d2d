"""Turns committed tokens into text that is safe to show: whole characters, and no stop string."""

from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from forerun.text.markers import possible_start
from forerun.text.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"
# Enough of the prompt for a decoder to know whether the answer starts a word.
_LEAD_IN_TOKENS = 4


class Detokenizer:
    """One answer's stream of text. `lead_in` is the prompt, if the answer continues it."""

    def __init__(self, tokenizer: Tokenizer, lead_in: Sequence[int], stops: Sequence[str]) -> None:
        self._tokenizer = tokenizer
        self._stops = stops
        self._decoder = self._decoder_after(lead_in[-_LEAD_IN_TOKENS:])
        self._undecoded: list[int] = []  # they end inside a character
        self._held = ""  # it may be the start of a stop string
        self.stopped = False

    def push(self, token: int) -> str:
        self._undecoded.append(token)
        try:
            text = self._decoder.step(self._tokenizer.core, token)
        except Exception:  # an invalid byte changed how a byte-fallback decoder reads earlier ones
            self._decoder = self._decoder_after([token])
            text = self._tokenizer.decode(self._undecoded)
        if text is None:
            return ""
        self._undecoded.clear()
        return self._release(text)

    def finish(self) -> str:
        """Whatever is still held back."""
        if self.stopped:
            return ""
        return self._release(self._tokenizer.decode(self._undecoded)) + self._held

    def _decoder_after(self, tokens: Sequence[int]) -> DecodeStream:
        whole = not self._tokenizer.decode(tokens).endswith(_REPLACEMENT)
        return DecodeStream(ids=list(tokens) if whole else [], skip_special_tokens=True)

    def _release(self, new_text: str) -> str:
        text = self._held + new_text
        starts = [start for stop in self._stops if (start := text.find(stop)) >= 0]
        if starts:
            self.stopped, self._held = True, ""
            return text[: min(starts)]
        safe = possible_start(text, self._stops)
        self._held = text[safe:]
        return text[:safe]

"""Turns committed tokens into text that is safe to show: whole characters, and no stop string."""

from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from forerun.text.channels import Channels
from forerun.text.stop_strings import StopStrings
from forerun.text.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"
# Enough of the prompt for a decoder to know whether the answer starts a word.
_LEAD_IN_TOKENS = 4


class Detokenizer:
    """One answer's stream of text. `lead_in` is the prompt, if the answer continues it."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        lead_in: Sequence[int],
        stops: StopStrings | None = None,
        shows_controls: bool = False,
        channels: Channels | None = None,
    ) -> None:
        self._markers = channels.markers if channels else {}
        self._rewriter = channels.rewriter() if channels else None
        self._tokenizer, self._stops, self._shows_controls = tokenizer, stops, shows_controls
        self._decoder = self._decoder_after(lead_in[-_LEAD_IN_TOKENS:])
        self._undecoded: list[int] = []  # tokens that end inside a character

    @property
    def stopped(self) -> bool:
        return bool(self._stops and self._stops.stopped)

    def push(self, token: int, may_stop: bool = True) -> str:
        """Adds a token, and returns the text that has become safe to show."""
        text, marker = self._decode(token), self._markers.get(token)
        if rewriter := self._rewriter:
            text = rewriter.text(text.removesuffix(marker or ""))
            text += rewriter.marker(marker) if marker else ""
        if not self._stops:
            return text
        control = (
            None if self._shows_controls or marker else self._tokenizer.control_spellings.get(token)
        )
        if control and self._stops.watches(control):
            return self._stops.push(control, shown=False, may_stop=may_stop)
        return self._stops.push(text, may_stop=may_stop)

    def finish(self, cut: bool = False) -> str:
        """Returns the text that is still held back. `cut` means that a limit ended the answer."""
        if self.stopped:
            return ""
        text = self._tokenizer.decode(self._undecoded, self._shows_controls)
        if self._rewriter:
            text = self._rewriter.text(text) + self._rewriter.finish(cut)
        return self._stops.push(text, last=True) if self._stops else text

    def _decode(self, token: int) -> str:
        self._undecoded.append(token)
        text: str | None
        try:
            text = self._decoder.step(self._tokenizer.core, token)
        except Exception:  # an invalid byte changed how a byte-fallback decoder reads earlier ones
            self._decoder = self._decoder_after([token])
            text = self._tokenizer.decode(self._undecoded, self._shows_controls)
        if text is not None:
            self._undecoded.clear()
        return text or ""

    def _decoder_after(self, tokens: Sequence[int]) -> DecodeStream:
        whole = not self._tokenizer.decode(tokens).endswith(_REPLACEMENT)
        return DecodeStream(list(tokens) if whole else [], not self._shows_controls)

"""Fill in the middle: the prompt that asks a code model for the text at a cursor."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from forerun.chat.templates.control_tokens import ControlTokens
from forerun.errors import InputError
from forerun.models.infill_markers import REQUIRED, SPELLINGS, setting_for
from forerun.text.tokenizer import Tokenizer
from forerun.utils.checks import check_text
from forerun.utils.portable import Portable

# Code models were trained with names for the repository and each file, which editors leave out.
_REPOSITORY_NAME, _FILE_NAME = "project", "file"
# A chat model's end token ends a turn, but it ends a middle with its base model's.
_END_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>")


@dataclass(frozen=True)
class Infill:
    """The text before and after a cursor, and other files as (name, text), most relevant last."""

    prefix: str
    suffix: str
    files: Sequence[tuple[str, str]] = ()


class InfillEncoder(Portable):
    """Tokenizes an `Infill`. In its texts, the spelling of a control token stays text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._markers = tokenizer, {}
        added = {token.content for token in tokenizer.core.get_added_tokens_decoder().values()}
        for role, spellings in SPELLINGS.items():
            named = tokenizer.named_tokens.get(setting_for(role), "")
            if marker := next((text for text in (named, *spellings) if text in added), None):
                self._markers[role] = marker

    @property
    def is_supported(self) -> bool:
        return all(role in self._markers for role in REQUIRED)

    @property
    def end_tokens(self) -> frozenset[int]:
        ids = map(self._tokenizer.core.token_to_id, (*self._markers.values(), *_END_OF_TEXT))
        return frozenset(id for id in ids if id is not None)

    def warm_up(self) -> None:
        _ = self.is_supported and self._controls

    def encode(self, infill: Infill, max_tokens: int) -> list[int]:
        """Leaves out the first of the other files, as far as needed to stay within `max_tokens`."""
        if not self.is_supported:
            raise InputError(
                f"{self._tokenizer.name} has no tokens for filling in a middle; use a code model "
                "that has, such as Qwen/Qwen2.5-Coder-1.5B"
            )
        marks, text, encode = self._markers, self._disguised, self._controls.encode
        own = encode(
            f"{marks['prefix']}{text(infill.prefix)}{marks['suffix']}{text(infill.suffix)}"
            + marks["middle"]
        )
        plain, marked = (self._tokenizer.encode("a", add) for add in (False, True))
        bos = marked[: marked.index(plain[0])]
        separator, repository = marks.get("file", "\n\n"), marks.get("repository")
        before = encode(f"{repository}{_REPOSITORY_NAME}\n") if repository else []
        after = encode(f"{separator}{_FILE_NAME}\n")
        room, files = max_tokens - len(bos + before + after + own), list[int]()
        for name, content in reversed(infill.files):
            tokens = encode(f"{separator}{text(name or _FILE_NAME)}\n{text(content)}")
            if len(files) + len(tokens) > room:
                break
            files = tokens + files
        return bos + (before + files + after if files else []) + own

    def _disguised(self, text: str) -> str:
        return self._controls.disguised(check_text("the text to fill in", text))

    @cached_property
    def _controls(self) -> ControlTokens:
        return ControlTokens(self._tokenizer, self._markers.values())

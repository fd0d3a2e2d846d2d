"""Finds the turns in one model's prompt, and writes turns for another, without their templates."""

import re
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeAlias

from forerun.errors import ForerunError
from forerun.kv.prefix_cache import common_length
from forerun.text.byte_codec import ByteCodec

EncodeChat: TypeAlias = Callable[[Sequence[dict[str, str]]], list[int]]

# In a marked text, the first 256 characters stand for bytes, and the others for control tokens.
_CONTROL = re.compile("([^\0-\xff])")
_WORD = "Zq9text"
_SPACE = " \t\r\n"  # other white space would be a part of a character here
_EMPTY_THOUGHT = re.compile(r"^\s*<think>\s*</think>\s*", re.ASCII)


class Turn(NamedTuple):
    role: Literal["system", "user", "assistant", "none"]  # the last is a plain prompt
    text: bytes


class _Frames(NamedTuple):
    """What a template writes around texts, as marked text."""

    opening: str  # before the user's first, without a system prompt
    to_assistant: str
    to_user: str
    to_answer: str  # as `to_assistant`, for the answer that is still to come
    before_system: str
    after_system: str


# For a model without a template.
_PLAIN = _Frames("User: ", "\n\nAssistant: ", "\n\nUser: ", "\n\nAssistant: ", "", "\n\nUser: ")


class TurnMarkers:
    """What a chat template puts between turns, as two small conversations show it.

    `start` is what the tokenizer puts before a plain prompt.
    """

    def __init__(self, codec: ByteCodec, encode: EncodeChat | None, start: Sequence[int]) -> None:
        self._codec, self._start = codec, list(start)
        self._controls = sorted(codec.controls)
        self._marks = {id: chr(256 + index) for index, id in enumerate(self._controls)}
        found = encode and self._probed(encode)
        self._frames = frames = found or _PLAIN
        self._chats = bool(found)
        ending = _shared(frames.after_system[::-1], frames.to_user[::-1])[::-1]
        self._user = ending if ending.strip(_SPACE) else frames.to_user
        assistant = _shared(frames.to_assistant, frames.to_answer)
        headers = [one for one in (self._user, assistant) if found and one.strip(_SPACE)]
        self._headers = re.compile(f"({'|'.join(map(re.escape, headers)) or '(?!)'})")

    @property
    def turn_end(self) -> int | None:
        """The control token with which the assistant ends a turn."""
        found = _CONTROL.search(self._frames.to_user)
        return self._controls[ord(found[0]) - 256] if found else None

    def read(self, tokens: Sequence[int]) -> list[Turn]:
        """The last turn is still open. The template's own system prompt is left out."""
        frames, text = self._frames, self._marked(tokens)
        if self._chats and text.startswith(frames.opening):
            text = self._user + text.removeprefix(frames.opening)
        first, *rest = self._headers.split(text)
        if not rest:
            return [Turn("none", _unmarked(first))]
        shared = _shared(first, frames.before_system)
        if shared != frames.before_system:  # such as SmolLM3's, from its date on
            shared = shared[: shared.rfind("\n") + 1]
        turns = [Turn("system" if rest[0] == self._user else "user", _bare(first[len(shared) :]))]
        for header, content in zip(rest[::2], rest[1::2], strict=True):
            turns.append(Turn("user" if header == self._user else "assistant", _bare(content)))
        closed = [Turn(role, text.strip()) for role, text in turns[:-1]]
        return [turn for turn in closed if turn.text] + turns[-1:]

    def write(self, turns: Sequence[Turn]) -> tuple[list[int], bytes]:
        """The tokens up to the last control token, and the text after that."""
        frames, text, previous = self._frames, "", None
        for number, (role, content) in enumerate(turns, 1):
            if role == "system":
                text += frames.before_system
            elif role != "none" and previous in (None, "system"):
                text += frames.after_system if previous else frames.opening
            elif role == "user":
                text += frames.to_user
            if role == "assistant":
                text += frames.to_answer if number == len(turns) else frames.to_assistant
            text, previous = text + content.decode("latin-1"), role
        *pieces, last = _CONTROL.split(text)
        tokens = [] if self._chats and previous != "none" else list(self._start)
        for piece, mark in zip(pieces[::2], pieces[1::2], strict=True):
            tokens += [*self._codec.encode(_unmarked(piece)), self._controls[ord(mark) - 256]]
        return tokens, _unmarked(last)

    def _marked(self, tokens: Sequence[int]) -> str:
        marks, spelling = self._marks, self._codec.spelling
        return "".join(marks.get(id) or spelling(id).decode("latin-1") for id in tokens)

    def _probed(self, encode: EncodeChat) -> _Frames | None:
        def around(*roles: str) -> list[str]:
            messages = [{"role": role, "content": _WORD} for role in roles]
            return self._marked(encode(messages)).split(_WORD)

        try:
            chat, with_system = around("user", "assistant", "user"), around("system", "user")
        except ForerunError:  # that is reported to whoever sends a chat
            return None
        return _Frames(*chat, *with_system[:2]) if (len(chat), len(with_system)) == (4, 3) else None


def _shared(ours: str, theirs: str) -> str:
    return ours[: common_length(ours, theirs)]


def _unmarked(text: str) -> bytes:
    return text.encode("latin-1", "ignore")


def _bare(text: str) -> bytes:
    return _unmarked(_EMPTY_THOUGHT.sub("", _CONTROL.sub("", text), count=1))

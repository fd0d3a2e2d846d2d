"""Splits one model's prompt into turns and writes turns for another, without a template."""

import re
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeAlias

from forerun.errors import ForerunError
from forerun.kv.prefix_cache import common_length
from forerun.text.byte_codec import ByteCodec

EncodeChat: TypeAlias = Callable[[Sequence[dict[str, str]]], list[int]]

# In marked text, code points below 256 stand for bytes, and higher ones for control tokens.
_CONTROL = re.compile("([^\0-\xff])")
_PLACEHOLDER = "Zq9text"
_SPACE = " \t\r\n"  # in marked text, other white space is a byte of a UTF-8 character
_EMPTY_REASONING = re.compile(r"^\s*<think>\s*</think>\s*", re.ASCII)


class Turn(NamedTuple):
    role: Literal["system", "user", "assistant", "none"]  # "none" is a plain prompt
    text: bytes


class _Separators(NamedTuple):
    """What a chat template writes around the contents of messages, as marked text."""

    to_first_user: str  # when there is no system prompt
    to_assistant: str
    to_user: str
    to_answer: str  # as `to_assistant`, for the answer that is still to come
    before_system: str
    after_system: str


# For a model without a template.
_PLAIN = _Separators("User: ", "\n\nAssistant: ", "\n\nUser: ", "\n\nAssistant: ", "", "\n\nUser: ")


class TurnMarkers:
    """What a chat template puts between turns, found by rendering two small conversations.

    `start` is what the tokenizer puts before a plain prompt.
    """

    def __init__(self, codec: ByteCodec, encode: EncodeChat | None, start: Sequence[int]) -> None:
        self._codec, self._start = codec, list(start)
        self._controls = sorted(codec.controls)
        self._marks = {id: chr(256 + index) for index, id in enumerate(self._controls)}
        found = encode and self._probe_template(encode)
        self._separators = separators = found or _PLAIN
        self._has_template = bool(found)
        ending = _common_prefix(separators.after_system[::-1], separators.to_user[::-1])[::-1]
        self._user_header = ending if ending.strip(_SPACE) else separators.to_user
        assistant = _common_prefix(separators.to_assistant, separators.to_answer)
        headers = [
            header for header in (self._user_header, assistant) if found and header.strip(_SPACE)
        ]
        self._headers = re.compile(f"({'|'.join(map(re.escape, headers)) or '(?!)'})")

    @property
    def turn_end(self) -> int | None:
        """The control token with which the assistant ends a turn."""
        found = _CONTROL.search(self._separators.to_user)
        return self._controls[ord(found[0]) - 256] if found else None

    def read(self, tokens: Sequence[int]) -> list[Turn]:
        """Splits a prompt into turns, the last still open. Drops the template's system prompt."""
        separators, text = self._separators, self._marked(tokens)
        if self._has_template and text.startswith(separators.to_first_user):
            text = self._user_header + text.removeprefix(separators.to_first_user)
        first, *rest = self._headers.split(text)
        if not rest:
            return [Turn("none", _unmarked(first))]
        shared = _common_prefix(first, separators.before_system)
        if shared != separators.before_system:  # SmolLM3's, for one, differs from its date on
            shared = shared[: shared.rfind("\n") + 1]
        user = self._user_header
        turns = [Turn("system" if rest[0] == user else "user", _turn_text(first[len(shared) :]))]
        for header, content in zip(rest[::2], rest[1::2], strict=True):
            turns.append(Turn("user" if header == user else "assistant", _turn_text(content)))
        closed = [Turn(role, text.strip()) for role, text in turns[:-1]]
        return [turn for turn in closed if turn.text] + turns[-1:]

    def write(self, turns: Sequence[Turn]) -> tuple[list[int], bytes]:
        """Renders turns as the tokens up to the last control token, and the bytes after it."""
        separators, text, previous = self._separators, "", None
        for number, (role, content) in enumerate(turns, 1):
            if role == "system":
                text += separators.before_system
            elif role != "none" and previous in (None, "system"):
                text += separators.after_system if previous else separators.to_first_user
            elif role == "user":
                text += separators.to_user
            if role == "assistant":
                text += separators.to_answer if number == len(turns) else separators.to_assistant
            text, previous = text + content.decode("latin-1"), role
        *pieces, last = _CONTROL.split(text)
        tokens = [] if self._has_template and previous != "none" else list(self._start)
        for piece, mark in zip(pieces[::2], pieces[1::2], strict=True):
            tokens += [*self._codec.encode(_unmarked(piece)), self._controls[ord(mark) - 256]]
        return tokens, _unmarked(last)

    def _marked(self, tokens: Sequence[int]) -> str:
        marks, spelling = self._marks, self._codec.spelling
        return "".join(marks.get(id) or spelling(id).decode("latin-1") for id in tokens)

    def _probe_template(self, encode: EncodeChat) -> _Separators | None:
        def around(*roles: str) -> list[str]:
            messages = [{"role": role, "content": _PLACEHOLDER} for role in roles]
            return self._marked(encode(messages)).split(_PLACEHOLDER)

        try:
            chat, with_system = around("user", "assistant", "user"), around("system", "user")
        except ForerunError:  # the error is reported when a chat is sent
            return None
        if (len(chat), len(with_system)) != (4, 3):
            return None
        return _Separators(*chat, *with_system[:2])


def _common_prefix(first: str, second: str) -> str:
    return first[: common_length(first, second)]


def _unmarked(text: str) -> bytes:
    return text.encode("latin-1", "ignore")


def _turn_text(text: str) -> bytes:
    """A turn's bytes, without control tokens or an empty <think> at the start."""
    return _unmarked(_EMPTY_REASONING.sub("", _CONTROL.sub("", text), count=1))

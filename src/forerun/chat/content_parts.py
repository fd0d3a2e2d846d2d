"""Turns a message's content parts, in any API's form, into text for a text-only model."""

import json
import re
from collections.abc import Mapping
from typing import Any

from forerun.utils.checks import is_list, refuse

# Each kind of media, and a pattern that recognises it in a part's type.
_MEDIA = {
    "image": "image|screenshot",
    "audio": "audio",
    "video": "video",
    "file": "^(input_)?file$|^document$|^container_upload$",
    "encrypted_content": "^encrypted_content$",
}
# Fields that are meant for the API's provider, and not for a model.
_PROVIDER_FIELDS = re.compile("encrypted_.*|signature|cache_control|citations|caller")


class ContentReader:
    """Turns one conversation's content into text.

    A part that is not text becomes a note to the model, and its kind is added to `omitted`.
    """

    def __init__(self) -> None:
        self.omitted: set[str] = set()

    def text(self, content: Any, is_question: bool = False) -> str:
        """Joins text or a list of parts. With `is_question`, a non-text part is refused."""
        if isinstance(content, str):
            return content
        if not is_list(content):
            raise refuse("the content", "text or a list of text parts", content)
        return "\n".join(self._part(part, is_question) for part in content)

    def data(self, value: Any) -> str:
        """Returns any JSON as text, such as the result of a tool that the API's provider ran."""
        readable = self._readable(value)
        if isinstance(readable, list) and all(isinstance(item, str) for item in readable):
            return "\n".join(readable)
        return readable if isinstance(readable, str) else json.dumps(readable, ensure_ascii=False)

    def note(self, kind: str) -> str:
        self.omitted.add(kind)
        return f"[{kind.replace('_', ' ')} left out: you can read only plain text]"

    def _part(self, part: Any, is_question: bool) -> str:
        match part:
            case {"type": "document", "source": {"type": "text" | "content", **source}}:
                text = self.text(source.get("data", source.get("content")), is_question)
                return _with_headings(text, part.get("title"), part.get("context"))
            case {"type": "search_result", "content": content}:
                return _with_headings(
                    self.text(content, is_question), part.get("title"), part.get("source")
                )
            case {"type": "tool_reference", "tool_name": str(name)}:
                return f"The tool {name} can be called."
            case {"type": "browser_state"}:
                return self.data(part)
            case {"type": str(type)} if kind := _media_kind(type):
                if not is_question:
                    return self.note(kind)
            case {"text": str(text)} | {"refusal": str(text)}:
                return text
        raise refuse("a part of the content", '{"type": "text", "text": ...}', part)

    def _readable(self, value: Any) -> Any:
        match value:
            case {"type": "text" | "output_text", "text": str(text)} if "url" not in value:
                return text
            case {"type": str(type)} if _media_kind(type):
                return self._part(value, False)
            case Mapping():
                fields = (name for name in value if not _PROVIDER_FIELDS.fullmatch(name))
                return {name: self._readable(value[name]) for name in fields}
        return list(map(self._readable, value)) if is_list(value) else value


def joined_parts(content: Any) -> str:
    """Joins content into one string, and refuses any part that is not text."""
    return ContentReader().text(content, is_question=True)


def _media_kind(type: str) -> str | None:
    return next((kind for kind, words in _MEDIA.items() if re.search(words, type[:64])), None)


def _with_headings(text: str, *headings: object) -> str:
    return "\n".join(
        [*(heading for heading in headings if heading and isinstance(heading, str)), text]
    )

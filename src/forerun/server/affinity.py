"""Derives a conversation's key from a request body, so that its turns go to one replica."""

import hashlib
import json
import re
from typing import Any

from pydantic_core import from_json

from forerun.chat.messages import without_billing_line

KEY_LENGTH = 16  # hex digits
# A text completion is keyed by this many leading characters or tokens of its prompt.
_PREFIX_LENGTH = 256
# Parsing here can block the event loop, and so every client.
_MAX_PARSED_BYTES = 128 << 10
# A response's id begins with the key of its conversation.
_PREVIOUS_ID = re.compile(
    rb'"previous_response_id"\s{0,99}:\s{0,99}"resp_([0-9a-f]{%d})' % KEY_LENGTH
)


def conversation_key(body: bytes) -> str:
    """Hashes the messages through the first user message, which all later turns repeat."""
    if found := _PREVIOUS_ID.search(body):
        return found[1].decode()
    body = body[:_MAX_PARSED_BYTES]
    try:
        prefix = _prefix(from_json(body, allow_partial="trailing-strings"))
        body = json.dumps(prefix, sort_keys=True).encode()
    except (ValueError, LookupError, TypeError, AttributeError):
        pass  # any replica can reject a malformed body
    return hashlib.sha256(body).hexdigest()[:KEY_LENGTH]


def _prefix(given: Any) -> Any:
    messages = given.get("messages", given.get("input"))
    if messages is None:
        return given["prompt"][:_PREFIX_LENGTH]
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    roles = [message.get("role") for message in messages]
    # Only the texts count, since clients move cache markers from one message to the next.
    return [_texts(message.get("content")) for message in messages[: roles.index("user") + 1]]


def _texts(content: Any) -> Any:
    texts = [part.get("text") for part in content] if isinstance(content, list) else [content]
    return without_billing_line("\n".join(map(str, texts)))

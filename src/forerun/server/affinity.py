"""Names the conversation that a body belongs to, so that all its turns can go to one replica."""

import hashlib
import json
import re
from typing import Any

from pydantic_core import from_json

from forerun.chat.messages import without_billing_line

KEY_LENGTH = 16
# Of a completion's prompt, so many characters or tokens say which text it goes on with.
_OPENING = 256
# No more of a body is parsed here, where it would hold up every client.
_PARSED_BYTES = 128 << 10
# A response's id begins with the key of its conversation.
_PREVIOUS = re.compile(rb'"previous_response_id"\s{0,99}:\s{0,99}"resp_([0-9a-f]{%d})' % KEY_LENGTH)


def conversation_key(body: bytes) -> str:
    """The same for every turn of a conversation: its messages, up to the first of the user's."""
    if found := _PREVIOUS.search(body):
        return found[1].decode()
    body = body[:_PARSED_BYTES]
    try:
        opening = _opening(from_json(body, allow_partial="trailing-strings"))
        body = json.dumps(opening, sort_keys=True).encode()
    except (ValueError, LookupError, TypeError, AttributeError):
        pass  # any replica can say what is wrong with it
    return hashlib.sha256(body).hexdigest()[:KEY_LENGTH]


def _opening(given: Any) -> Any:
    messages = given.get("messages", given.get("input"))
    if messages is None:
        return given["prompt"][:_OPENING]
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    roles = [message.get("role") for message in messages]
    # Only the texts, since clients move marks for caching from one message to the next.
    return [_texts(message.get("content")) for message in messages[: roles.index("user") + 1]]


def _texts(content: Any) -> Any:
    texts = [part.get("text") for part in content] if isinstance(content, list) else [content]
    return without_billing_line("\n".join(map(str, texts)))

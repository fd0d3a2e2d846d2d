"""Tells callers apart, so that none can learn of another's text from the caches."""

import hashlib
import json
import re

from starlette.datastructures import Headers
from starlette.types import Scope

_FORWARDED = ("forwarded", "x-forwarded-for", "x-real-ip", "cf-connecting-ip")
# Some proxies add the caller's port, which changes with each connection.
_PORT = re.compile(r"(?<=\]):\d+|(?<=\.\d):\d+|(?<=\.\d\d):\d+|(?<=\.\d\d\d):\d+")
# Claude Code's id of a user ends with that of the conversation.
_SESSION = re.compile(r"session(_id)?[^0-9a-f]{1,4}[0-9a-f-]{36}")


def given_keys(headers: Headers) -> list[str]:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    given = [token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    return [key for key in given if key]


def caller_of(request: Scope) -> str:
    """A digest of the key and the address. A forged header only adds to the real address."""
    headers, (address, _) = Headers(scope=request), request.get("client") or ("", 0)
    forwarded = [_PORT.sub("", ",".join(headers.getlist(name))) for name in _FORWARDED]
    return _digest(sorted(set(given_keys(headers))), address, forwarded)


def scope_of(salt: str | None, caller: str, *users: object) -> str:
    """The salt for the engine. No salt that a client sends can name a caller's scope."""
    if salt:
        return _digest(salt)
    return _digest(caller, [_SESSION.sub("", str(user or "")) for user in users])


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

"""Tells callers apart, so that none can learn of another's text from the caches."""

import hashlib
import json
import re
from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.types import Scope

_UNSALTED = "caller "
_FORWARDED = ("forwarded", "x-forwarded-for", "x-real-ip", "cf-connecting-ip")
# Some proxies add the caller's port, which changes with each connection.
_PORT = re.compile(r"(?<=\]):\d+|(?<=\.\d):\d+|(?<=\.\d\d):\d+|(?<=\.\d\d\d):\d+")
# Claude Code's user id ends with a session id, which changes with each conversation.
_SESSION = re.compile(r"session(_id)?[^0-9a-f]{1,4}[0-9a-f-]{36}")
_PROXY_HEADER = re.compile("via|x-forwarded-.*")
_LOOPBACK = re.compile(
    r"(localhost|(::ffff:)?127(\.\d+){3}|0\.0\.0\.0|::1|\[::1?\])(:\d+)?", re.IGNORECASE
)


class Caller(NamedTuple):
    """The sender of a request."""

    digest: str  # a hash of the API key and the address
    is_local: bool  # a program on this machine, with no proxy between


def given_keys(headers: Headers) -> list[str]:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    given = [token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    return [key for key in given if key]


def caller_of(request: Scope) -> Caller:
    """Identifies the caller. A forged proxy header adds to the real address, never replaces it."""
    headers, (address, _) = Headers(scope=request), request.get("client") or ("", 0)
    forwarded = [_PORT.sub("", ",".join(headers.getlist(name))) for name in _FORWARDED]
    is_proxied = any(name in _FORWARDED or _PROXY_HEADER.fullmatch(name) for name in headers)
    # A proxy that adds no header still shows in the Host header, or by nginx's default HTTP/1.0.
    is_direct = _LOOPBACK.fullmatch(headers.get("host", "")) and request["http_version"] != "1.0"
    is_local = bool(is_direct and not is_proxied and _LOOPBACK.fullmatch(address))
    return Caller(_digest(sorted(set(given_keys(headers))), address, forwarded), is_local)


def scope_of(salt: str | None, caller: str, *users: object) -> str:
    """Returns the engine's cache salt. No salt from a client can name a caller's own scope."""
    if salt:
        return _digest(salt)
    return _UNSALTED + _digest(caller, [_SESSION.sub("", str(user or "")) for user in users])


def is_unsalted(scope: object) -> bool:
    """Whether a request's scope is its caller's own: it has no salt, and may be cached."""
    return isinstance(scope, str) and scope.startswith(_UNSALTED)


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

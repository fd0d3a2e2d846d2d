"""Access control: API keys, and which web origins may call the server."""

import hmac
import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from forerun.server.apis.api_errors import ApiError
from forerun.server.http.refusals import refusal
from forerun.server.http.scopes import given_keys
from forerun.server.server_config import ServerConfig

_OPEN_PATHS = ("/", "/health")
_LOOPBACK = re.compile(r"https?://(([\w-]+\.)*localhost|127(\.\d+){3}|0\.0\.0\.0|\[::1\])(:\d+)?")
# Hosts that public DNS cannot answer for: addresses, names without dots, and reserved domains.
_NOT_PUBLIC = re.compile(
    r"https?://([\d.]+|\[[\da-f:.]+\]|[\w-]+|[\w.-]+\.(localhost|local|internal|home\.arpa))(:\d+)?"
)


class AccessMiddleware:
    """Middleware that checks a request's key and origin."""

    def __init__(self, app: ASGIApp, options: ServerConfig, is_local: bool) -> None:
        self._app, self._options, self._origins = app, options, options.origins
        self._own_hosts = _LOOPBACK if is_local else _NOT_PUBLIC

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        failure = None if path in _OPEN_PATHS else self._denial(path, Headers(scope=scope))
        await (refusal(path, failure) if failure else self._app)(scope, receive, send)

    def _denial(self, path: str, headers: Headers) -> ApiError | None:
        if self._is_foreign_origin(headers):
            return ApiError(403, "pages of this origin may not call the server; see --allow-origin")
        kind, keys, given = "API", self._options.api_keys, given_keys(headers)
        if self._options.admin_key and path.startswith("/admin"):
            kind, keys = "admin", [self._options.admin_key]
        if keys and not any(
            hmac.compare_digest(candidate.encode("latin-1"), key.encode())
            for candidate in given
            for key in keys
        ):
            return ApiError(
                401,
                f"the {kind} key is {'wrong' if given else 'missing'}; "
                'send it as "Authorization: Bearer KEY" or "x-api-key: KEY"',
                code="invalid_api_key",
                headers={"WWW-Authenticate": "Bearer"},
            )
        return None

    def _is_foreign_origin(self, headers: Headers) -> bool:
        """Whether the request comes from a web page that is neither ours nor allowed.

        CORS only hides the reply, so without this check any page could keep the engine busy.
        """
        origin = headers.get("origin")
        if origin is None or origin in self._origins or "*" in self._origins:
            return False
        # DNS rebinding: a site can point its name at this machine, so that Origin matches Host.
        if not self._options.api_keys and not self._own_hosts.fullmatch(origin):
            return True
        # Behind a proxy the host may differ, so the browser's Sec-Fetch-Site also counts.
        ours = origin.partition("://")[2] == headers.get("host")
        return not ours and headers.get("sec-fetch-site") != "same-origin"

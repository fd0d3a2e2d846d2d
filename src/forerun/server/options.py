"""The server's own settings, checked."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from forerun.checks import check_integer, check_number, refuse
from forerun.errors import InputError

# A pass takes at most 4,096 rows, and each answer may bring 65.
MOST_RUNNING = 60


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    host: str
    port: int
    api_key: str | None
    admin_key: str | None
    origins: Sequence[str]
    max_running: int
    max_waiting: int
    max_body: int
    stall_seconds: float

    def __post_init__(self) -> None:
        check_integer("--port", self.port, 0, 65535)
        check_integer("--max-running", self.max_running, 1, MOST_RUNNING)
        check_integer("--max-waiting", self.max_waiting, 0)
        check_integer("--max-body", self.max_body, 1)
        check_number("--stall-seconds", self.stall_seconds, 0.1, 86400)
        if not self.host:
            raise refuse("--host", "an address such as 127.0.0.1", self.host)
        for kind, key in (("API", self.api_key), ("admin", self.admin_key)):
            if key is not None and not re.fullmatch(r"[!-~]+", key):
                raise InputError(
                    f"the {kind} key must be printable ASCII without spaces, and not empty"
                )
        if self.admin_key and self.admin_key == self.api_key:
            raise InputError("the admin key must differ from the API key, which every client holds")
        for origin in self.origins:
            if not re.fullmatch(r"\*|[\w+.-]+://[^/\s]+", origin):
                raise refuse("--allow-origin", "* or such as https://example.org:8443", origin)

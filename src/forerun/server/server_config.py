"""The server's own settings, and their validation."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from forerun.errors import InputError
from forerun.learning.run_plan import Schedule
from forerun.sampling.params import SamplingParams
from forerun.utils.checks import check_integer, check_number, refuse

_MAX_RUNNING_ON_CPU = 60  # a native pass takes at most 4,096 rows, and a request may need 65
_MAX_RUNNING_ON_GPU = 256


def parse_replicas(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"([1-9]\d{0,2})(?:-(\d{1,3}))?", text)
    if not found or int(found[2] or found[1]) < int(found[1]):
        raise refuse("--replicas", "a number from 1 to 999, or a range such as 1-4", text)
    return int(found[1]), int(found[2] or found[1])


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    host: str
    port: int
    api_keys: Sequence[str]
    admin_key: str | None
    origins: Sequence[str]
    max_running: int
    max_waiting: int
    max_body: int
    stall_seconds: float
    replicas: tuple[int, int] | None  # (min, max)
    ray_address: str | None
    served_name: str | None = None
    chat_template: str | None = None  # the template's source text
    log_level: int = logging.INFO
    defaults: SamplingParams = field(default_factory=SamplingParams)
    learning: Schedule = field(default_factory=Schedule)

    def __post_init__(self) -> None:
        check_integer("--port", self.port, 0, 65535)
        check_integer("--max-running", self.max_running, 1, _MAX_RUNNING_ON_GPU)
        check_integer("--max-waiting", self.max_waiting, 0)
        check_integer("--max-body", self.max_body, 1)
        check_number("--stall-seconds", self.stall_seconds, 0.1, 86400)
        if self.ray_address is not None and not (self.replicas and self.ray_address):
            raise InputError("--ray-address needs an address such as 10.0.0.1:6379, and --replicas")
        name = self.served_name
        if name is not None and not (0 < len(name) <= 256 and name.isprintable()):
            raise refuse("--served-model-name", "1 to 256 printable characters", name)
        if not self.host:
            raise refuse("--host", "an address such as 127.0.0.1", self.host)
        for kind, key in (*(("API", key) for key in self.api_keys), ("admin", self.admin_key)):
            if key is not None and not re.fullmatch(r"[!-~]+", key):
                raise InputError(
                    f"the {kind} key must be printable ASCII without spaces, and not empty"
                )
        if self.admin_key in self.api_keys:
            raise InputError("the admin key must differ from the API keys, which clients hold")
        for origin in self.origins:
            if not re.fullmatch(r"\*|[\w+.-]+://[^/\s]+", origin):
                raise refuse("--allow-origin", "* or such as https://example.org:8443", origin)

    def check_for(self, on_gpu: bool) -> None:
        """Checks the limits that depend on the device."""
        if not on_gpu:
            check_integer("--max-running, without a GPU,", self.max_running, 1, _MAX_RUNNING_ON_CPU)

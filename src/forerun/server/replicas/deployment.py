"""The service over all replicas. Ray routes, checks health, restarts and scales."""

import contextlib
import logging
import re
import secrets
import threading
from collections.abc import Iterator
from typing import Any

import ray
from prometheus_client.core import GaugeMetricFamily, Metric
from ray import serve
from ray.serve.config import RequestRouterConfig
from starlette.responses import Response

from forerun.config import DrafterSpecs, EngineConfig, drafter_names
from forerun.errors import ModelError, ResourceError
from forerun.server.affinity import conversation_key
from forerun.server.apis.api_errors import ApiError, still_loading
from forerun.server.http.scopes import Caller
from forerun.server.replicas.relay import Relay
from forerun.server.replicas.replica import MARK, DrafterRegistry, DrafterVersion, Replica
from forerun.server.server_config import ServerConfig

_ROUTER: dict[str, Any] = {
    "request_router_class": "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
}
_QUIET = {"log_level": "CRITICAL", "enable_access_log": False}
_HEALTH_SECONDS, _ASKING_SECONDS = 2, 5
# A replica refuses what it has no room for before Ray would hold it back, since Ray would then
# hold back metrics and swaps as well.
_SPARE_PLACES = 32
# On a CPU, a pass is compute-bound by then, so another replica is the only way to go faster.
_REQUESTS_A_REPLICA = 4
# Ray's defaults wait for about a minute, but a replica with packed weights starts in seconds.
_GROWTH = {"look_back_period_s": 12, "upscale_delay_s": 5}


@contextlib.contextmanager
def deployed(config: EngineConfig, options: ServerConfig) -> Iterator["ReplicatedService"]:
    assert options.replicas
    logging.getLogger("ray.serve").setLevel(logging.CRITICAL)
    fewest, most = options.replicas
    scaling = {"min_replicas": fewest, "max_replicas": most, **_GROWTH}
    scaling["target_ongoing_requests"] = _REQUESTS_A_REPLICA
    wanted, name = DrafterVersion(0, config.drafters), f"forerun-{secrets.token_hex(4)}"
    registry = ray.remote(num_cpus=0)(DrafterRegistry).remote(wanted)
    deployment: Any = serve.deployment(
        num_replicas=fewest if fewest == most else None,
        autoscaling_config=None if fewest == most else scaling,
        ray_actor_options=_needs(config, fewest),
        max_ongoing_requests=options.max_running + options.max_waiting + _SPARE_PLACES,
        max_queued_requests=max(options.max_waiting, 1),
        request_router_config=RequestRouterConfig(**_ROUTER),
        health_check_period_s=_HEALTH_SECONDS,
        graceful_shutdown_wait_loop_s=0.1,
        max_constructor_retry_count=1,
    )(Replica)
    if not serve.status().applications:  # others' applications keep their proxies
        serve.start(proxy_location="Disabled", logging_config=_QUIET)
    try:
        try:
            application = deployment.bind(config, options, registry)
            handle = serve.run(application, name=name, route_prefix=None, logging_config=_QUIET)
        except RuntimeError as error:
            found = re.findall(MARK.format("(.*)"), str(error))
            reason = found[-1] if found else str(error).strip().splitlines()[-1]
            raise ModelError(f"a replica could not start: {reason}") from None
        yield ReplicatedService(handle, registry, wanted, fewest)
    finally:
        if options.ray_address:  # a Ray of our own is stopped whole
            serve.delete(name)


def _needs(config: EngineConfig, replicas: int) -> dict[str, int]:
    """Ray would wait for ever for what a cluster lacks."""
    present = ray.available_resources()
    on_cpu = config.backend == "native" or config.precision in ("q8", "q4")
    gpus = int("GPU" in ray.cluster_resources() and config.device != "cpu" and not on_cpu)
    for kind, each in (("CPU", config.threads), ("GPU", gpus)):
        if each * replicas > present.get(kind, 0):
            raise ResourceError(
                f"{replicas} replicas need {each * replicas} {kind}s, but Ray has "
                f"{present.get(kind, 0):.0f} free; lower --replicas or --threads, or add nodes"
            )
    return {"num_cpus": config.threads, "num_gpus": gpus}


class ReplicatedService:
    """The `Service` that hands each request to one of Ray's replicas."""

    def __init__(self, handle: Any, registry: Any, wanted: DrafterVersion, replicas: int) -> None:
        self._handle, self._registry, self._wanted = handle, registry, wanted
        self.card, description = handle.about.remote().result()
        self.description = f"{description}, replicas: {replicas}"
        self._stopped = threading.Event()
        self._loading: DrafterSpecs | None = None
        self._swaps = 0

    def run(self) -> None:
        self._stopped.wait()

    def stop(self) -> None:
        self._stopped.set()

    def check_room(self) -> None:
        """Each replica does."""

    async def answer(self, path: str, body: bytes, caller: Caller) -> Response:
        return Relay(self._handle, conversation_key(body), path, body, caller)

    async def stored(self, id: str, delete: bool) -> bytes | None:
        return next(filter(None, await self._ask_all("stored", id, delete)), None)

    async def metrics(self) -> list[Metric]:
        replies = await self._ask_all("metrics")
        merged: dict[str, Metric] = {}
        for replica, families in replies:
            for one in families:
                family = merged.setdefault(one.name, Metric(one.name, one.documentation, one.type))
                for sample in one.samples:
                    family.add_sample(
                        sample.name, {**sample.labels, "replica": replica}, sample.value
                    )
        count = GaugeMetricFamily("forerun_replicas", "Those that answered.", len(replies))
        return [count, *merged.values()]

    async def drafter(self) -> dict[str, Any]:
        replicas = await self._ask_all("drafter")
        return {
            "draft": drafter_names(self._wanted.specs),
            "drafters": [{**d, "replica": r["replica"]} for r in replicas for d in r["drafters"]],
            "loading": None if self._loading is None else drafter_names(self._loading),
            "swaps": self._swaps,
            "replicas": [{key: r[key] for key in ("replica", "pid", "draft")} for r in replicas],
        }

    async def swap(self, specs: DrafterSpecs) -> None:
        """If any replica cannot load them, the others go back."""
        if self._loading is not None:
            raise still_loading()
        self._loading, number = specs, self._wanted.number
        try:
            wanted = DrafterVersion(number + 1, specs)
            replies = await self._ask_all("swap", wanted, seconds=None)
            failures = [reply for reply in replies if reply]
            if not replies:
                failures.append(ApiError(503, "no replica is running; try again shortly"))
            if failures:
                wanted = DrafterVersion(number + 2, self._wanted.specs)
                await self._ask_all("swap", wanted, True, seconds=None)
            self._wanted = wanted
            await self._registry.post.remote(wanted)
        finally:
            self._loading = None
        if failures:
            raise failures[0]
        self._swaps += 1
        self.card["has_drafter"] = bool(specs)

    async def _ask_all(
        self, method: str, *arguments: object, seconds: float | None = _ASKING_SECONDS
    ) -> list[Any]:
        """Leaves out replicas that have died."""
        try:
            asking = self._handle.broadcast(method, *arguments)
            replies = await asking.results_async(timeout_s=seconds, return_exceptions=True)
        except (TimeoutError, serve.exceptions.RayServeException):
            return []
        return [
            one for one in replies if isinstance(one, ApiError) or not isinstance(one, Exception)
        ]

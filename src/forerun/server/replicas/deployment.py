"""The `Service` over all replicas. Ray does the routing, health checks, restarts and scaling."""

import contextlib
import logging
import re
import secrets
from collections.abc import Iterator
from typing import Any

import ray
from prometheus_client.core import GaugeMetricFamily, Metric
from ray import serve
from ray.exceptions import RayError
from ray.serve.config import RequestRouterConfig
from ray.serve.exceptions import BackPressureError, RayServeException
from starlette.types import Send

from forerun.config import DrafterSpecs, EngineConfig, drafter_names
from forerun.errors import ModelError, ResourceError
from forerun.server.affinity import conversation_key
from forerun.server.apis.api_errors import ApiError, queue_full, still_loading
from forerun.server.http.scopes import Caller
from forerun.server.metrics import labelled
from forerun.server.relay import Relay
from forerun.server.replicas.replica import ERROR_MARKER, DrafterRegistry, DrafterVersion, Replica
from forerun.server.server_config import ServerConfig
from forerun.server.service import Service

_ROUTER: dict[str, Any] = {
    "request_router_class": "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
}
_QUIET = {"log_level": "CRITICAL", "enable_access_log": False}
_HEALTH_CHECK_SECONDS = 2  # between health checks
_BROADCAST_SECONDS = 5  # the default wait for the replicas' replies
# Ray's limit on a replica's ongoing requests is this much above the replica's own. A full replica
# must refuse requests before Ray queues them, or Ray would queue metrics and swaps as well.
_SPARE_REQUESTS = 32
# The autoscaler's target. On a CPU such a batch is compute-bound, so only another replica helps.
_REQUESTS_PER_REPLICA = 4
# Ray's defaults wait about a minute to scale up. A replica with packed weights starts in seconds.
_UPSCALING = {"look_back_period_s": 12, "upscale_delay_s": 5}


@contextlib.contextmanager
def deployed(config: EngineConfig, options: ServerConfig) -> Iterator["ReplicatedService"]:
    assert options.replicas
    logging.getLogger("ray.serve").setLevel(logging.CRITICAL)
    min_replicas, max_replicas = options.replicas
    scaling = {"min_replicas": min_replicas, "max_replicas": max_replicas, **_UPSCALING}
    scaling["target_ongoing_requests"] = _REQUESTS_PER_REPLICA
    wanted, name = DrafterVersion(0, config.drafters), f"forerun-{secrets.token_hex(4)}"
    registry = ray.remote(num_cpus=0)(DrafterRegistry).remote(wanted)
    deployment: Any = serve.deployment(
        num_replicas=min_replicas if min_replicas == max_replicas else None,
        autoscaling_config=None if min_replicas == max_replicas else scaling,
        ray_actor_options=_replica_resources(config, min_replicas),
        max_ongoing_requests=options.max_running + options.max_waiting + _SPARE_REQUESTS,
        max_queued_requests=max(options.max_waiting, 1),
        request_router_config=RequestRouterConfig(**_ROUTER),
        health_check_period_s=_HEALTH_CHECK_SECONDS,
        graceful_shutdown_wait_loop_s=0.1,
        max_constructor_retry_count=1,
    )(Replica)
    if not serve.status().applications:  # other applications on the cluster keep their proxies
        serve.start(proxy_location="Disabled", logging_config=_QUIET)
    try:
        try:
            application = deployment.bind(config, options, registry)
            handle = serve.run(application, name=name, route_prefix=None, logging_config=_QUIET)
        except RuntimeError as error:
            found = re.findall(ERROR_MARKER.format("(.*)"), str(error))
            reason = found[-1] if found else str(error).strip().splitlines()[-1]
            raise ModelError(f"a replica could not start: {reason}") from None
        yield ReplicatedService(handle, registry, wanted, min_replicas)
    finally:
        if options.ray_address:  # a private cluster is shut down as a whole
            serve.delete(name)


def _replica_resources(config: EngineConfig, replicas: int) -> dict[str, int]:
    """Returns one replica's resources. Raises if Ray has too few, as it would wait for ever."""
    available = ray.available_resources()
    on_cpu = config.backend == "native" or config.precision in ("q8", "q4")
    gpus = int("GPU" in ray.cluster_resources() and config.device != "cpu" and not on_cpu)
    for kind, per_replica in (("CPU", config.threads), ("GPU", gpus)):
        if per_replica * replicas > available.get(kind, 0):
            raise ResourceError(
                f"{replicas} replicas need {per_replica * replicas} {kind}s, but Ray has "
                f"{available.get(kind, 0):.0f} free; lower --replicas or --threads, or add nodes"
            )
    return {"num_cpus": config.threads, "num_gpus": gpus}


class ReplicatedService(Service):
    """The `Service` that hands each request to one of Ray's replicas."""

    def __init__(self, handle: Any, registry: Any, wanted: DrafterVersion, replicas: int) -> None:
        self._handle, self._registry, self._wanted = handle, registry, wanted
        self.info, self.card, description = handle.about.remote().result()
        self.description = f"{description}, replicas: {replicas}"
        self._loading: DrafterSpecs | None = None
        self._swaps = 0

    def reply(self, path: str, body: bytes, caller: Caller) -> Relay:
        """The request goes to the replica that caches its prefix."""
        key = conversation_key(body)
        method = self._handle.options(method_name="answer", stream=True, session_id=key)

        async def forward(send: Send) -> None:
            messages, ended = method.remote(path, body, caller), False
            try:
                async for message in messages:
                    ended = "status" not in message and not message.get("more_body")
                    await send(message)
            except BackPressureError:
                raise queue_full() from None
            except (RayError, RayServeException):
                reason = "the replica that was answering has stopped; send the request again"
                raise ApiError(503, reason, None, "replica_lost", {"Retry-After": "1"}) from None
            finally:
                if not ended:
                    messages.cancel()

        return Relay(path, forward)

    async def stored(self, id: str, delete: bool) -> bytes | None:
        return next(filter(None, await self._broadcast("stored", id, delete)), None)

    async def metrics(self) -> list[Metric]:
        replies = await self._broadcast("metrics")
        count = GaugeMetricFamily("forerun_replicas", "Replicas that answered.", len(replies))
        return [count, *labelled("replica", replies)]

    async def drafter(self) -> dict[str, Any]:
        replicas = await self._broadcast("drafter")
        return {
            "draft": drafter_names(self._wanted.specs),
            "drafters": [{**d, "replica": r["replica"]} for r in replicas for d in r["drafters"]],
            "loading": None if self._loading is None else drafter_names(self._loading),
            "swaps": self._swaps,
            "learning": None,
            "replicas": [{key: r[key] for key in ("replica", "pid", "draft")} for r in replicas],
        }

    async def swap(self, specs: DrafterSpecs) -> None:
        """Swaps the drafters on every replica. If any replica fails, all roll back."""
        if self._loading is not None:
            raise still_loading()
        self._loading, number = specs, self._wanted.number
        try:
            wanted = DrafterVersion(number + 1, specs)
            replies = await self._broadcast("swap", wanted, seconds=None)
            failures = [reply for reply in replies if reply]
            if not replies:
                failures.append(ApiError(503, "no replica is running; try again shortly"))
            if failures:
                wanted = DrafterVersion(number + 2, self._wanted.specs)
                await self._broadcast("swap", wanted, True, seconds=None)
            self._wanted = wanted
            await self._registry.post.remote(wanted)
        finally:
            self._loading = None
        if failures:
            raise failures[0]
        self._swaps += 1
        self.card["has_drafter"] = bool(specs)

    async def _broadcast(
        self, method: str, *arguments: object, seconds: float | None = _BROADCAST_SECONDS
    ) -> list[Any]:
        """Calls a method on every replica, and returns the replies of those that are alive."""
        try:
            calls = self._handle.broadcast(method, *arguments)
            replies = await calls.results_async(timeout_s=seconds, return_exceptions=True)
        except (TimeoutError, RayServeException):
            return []
        return [
            reply
            for reply in replies
            if isinstance(reply, ApiError) or not isinstance(reply, Exception)
        ]

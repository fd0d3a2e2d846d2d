"""The server's lifecycle: listen, load the model, serve, and drain on a stop signal.

The engine has the main thread, so that loading can be interrupted like any other command.
"""

import asyncio
import contextlib
import gc
import ipaddress
import logging
import socket
import threading
from collections.abc import Coroutine, Iterator, Sequence
from concurrent import futures
from dataclasses import replace
from typing import Any

import uvicorn

from forerun.config import EngineConfig
from forerun.errors import InputError, ResourceError
from forerun.runtime.catalogue import ModelInfo
from forerun.server.children.on_demand import ChildPool, OnDemandService
from forerun.server.http.connections import HttpServer
from forerun.server.lineup import default_among, fetched, settings_for
from forerun.server.replicas import cluster
from forerun.server.routes import Routes
from forerun.server.routing import PulledModels, Router
from forerun.server.server_config import ServerConfig
from forerun.server.service import LocalService
from forerun.system.signals import on_stop, wait_interruptibly
from forerun.utils.progress import say

# By default the kernel buffers megabytes, which would hide a client that has stopped reading.
_SEND_BUFFER_BYTES = 64 << 10

_log = logging.getLogger("forerun")


def serve(models: Sequence[str], config: EngineConfig, options: ServerConfig) -> None:
    """One model runs in this process, and several each in a child."""
    listener = _listen(options)
    host, port = listener.getsockname()[:2]
    is_local = ipaddress.ip_address(host).is_loopback
    if not options.api_keys and not is_local:
        _log.warning("anyone who can reach %s may use this server; consider --api-key", host)
    address = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    routes = Routes(options, is_local)
    server = HttpServer(routes.app, options.stall_seconds, options.max_running)

    stopped, local = threading.Event(), list[LocalService]()

    def run_http() -> None:
        try:
            server.run([listener])
        finally:
            for service in local:
                service.stop()
            stopped.set()

    threading.Thread(target=run_http, daemon=True).start()
    with contextlib.ExitStack() as stack:
        if options.replicas:
            router = stack.enter_context(_on_replicas(models or [config.model], config, options))
        elif len(models) == 1:
            local.append(LocalService(replace(config, model=models[0]), options))
            router = Router(local)
        else:
            router = _in_children(models, config, options, server)
        gc.freeze()  # or every full collection would walk the loaded objects and stall streams
        _drain_on_signal(server)
        routes.router, (first, *others) = router, router.services
        more = f", and {len(others)} more on demand" * bool(others and not options.replicas)
        # Whatever the log's level, since nothing else tells the port.
        say(f"serving {first.card['id']}, {first.description}{more}, at {address}")
        if local and not server.should_exit:
            local[0].run()
        wait_interruptibly(stopped.wait)


def _in_children(
    names: Sequence[str], config: EngineConfig, options: ServerConfig, server: HttpServer
) -> Router:
    """Loads the first model. Without names, all that have been pulled are offered."""
    pool, pulled = ChildPool(config.memory), None if names else PulledModels()
    if pulled:
        names = [default_among(pulled.scan(), config, options)]

    def adopt(info: ModelInfo) -> OnDemandService:
        return OnDemandService(pool, info, *settings_for(info, config, options, not pool.models))

    router = Router(list(map(adopt, fetched(names, config, options))), pulled, adopt)
    server.after_requests = pool.stop
    for step in (router.offered, router.services[0].load, pool.start):
        _run_on(server.loop.result(), step())
    return router


def _run_on(loop: asyncio.AbstractEventLoop, step: Coroutine[Any, Any, object]) -> None:
    outcome = asyncio.run_coroutine_threadsafe(step, loop)
    wait_interruptibly(lambda seconds: futures.wait([outcome], seconds).done)
    outcome.result()


@contextlib.contextmanager
def _on_replicas(
    names: Sequence[str], config: EngineConfig, options: ServerConfig
) -> Iterator[Router]:
    """Each model has replicas of its own, and stays loaded."""
    assert options.replicas
    settings = [(replace(config, model=name), options) for name in names]
    if not options.ray_address:  # report a bad model or drafter before Ray's slow start
        infos = fetched(names, config, options)
        settings = [settings_for(info, config, options, info is infos[0]) for info in infos]
    elif len(names) > 1:
        raise InputError("with --ray-address, start a server for each model")
    cpus = options.replicas[1] * config.threads * len(names)
    with cluster.connected(options.ray_address, cpus), contextlib.ExitStack() as stack:
        from forerun.server.replicas.deployment import deployed

        yield Router([stack.enter_context(deployed(*setting)) for setting in settings])


def _listen(options: ServerConfig) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
        listener = socket.create_server((options.host, options.port), family=family)
    except (OSError, TypeError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise ResourceError(
            f"cannot listen on {options.host}, port {options.port}: {reason}; "
            "choose another --host or --port"
        ) from None
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _drain_on_signal(server: uvicorn.Server) -> None:
    """Makes the first stop signal drain the server. A second ends the process at once."""

    def drain(_number: int) -> None:
        restore()
        server.should_exit = True
        _log.info("finishing the requests that have begun; stop again to drop them")

    restore = on_stop(drain)

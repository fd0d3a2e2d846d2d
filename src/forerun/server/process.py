"""The server's lifecycle: listen, load the model, serve, and drain on a stop signal.

The engine has the main thread, so that loading can be interrupted like any other command.
"""

import contextlib
import gc
import ipaddress
import logging
import socket
import threading
from collections.abc import Iterator

import uvicorn

from forerun.config import EngineConfig
from forerun.errors import ResourceError
from forerun.runtime.drafters.drafter_set import check_drafters
from forerun.runtime.placement import place_target
from forerun.server.http.connections import HttpServer
from forerun.server.replicas import cluster
from forerun.server.routes import Routes
from forerun.server.server_config import ServerConfig
from forerun.server.service import LocalService, Service
from forerun.system.signals import on_stop

# By default the kernel buffers megabytes, which would hide a client that has stopped reading.
_SEND_BUFFER_BYTES = 64 << 10

_log = logging.getLogger("forerun")


def serve(config: EngineConfig, options: ServerConfig) -> None:
    listener = _listen(options)
    host, port = listener.getsockname()[:2]
    is_local = ipaddress.ip_address(host).is_loopback
    if not options.api_keys and not is_local:
        _log.warning("anyone who can reach %s may use this server; consider --api-key", host)
    address = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    routes = Routes(options, is_local)
    server = HttpServer(routes.app, options.stall_seconds, options.max_running)

    def run_http() -> None:
        try:
            server.run([listener])
        finally:
            if routes.service:
                routes.service.stop()

    threading.Thread(target=run_http, daemon=True).start()
    with _loaded_service(config, options) as service:
        gc.freeze()  # or every full collection would walk the loaded objects and stall streams
        _drain_on_signal(server)
        routes.service = service
        _log.info("serving %s, %s, at %s", service.card["id"], service.description, address)
        if not server.should_exit:
            service.run()


@contextlib.contextmanager
def _loaded_service(config: EngineConfig, options: ServerConfig) -> Iterator[Service]:
    if not options.replicas:
        yield LocalService(config, options)
        return
    if not options.ray_address:  # report a bad drafter before Ray's slow start
        check_drafters(place_target(config), config)
    with cluster.connected(options.ray_address, options.replicas[1] * config.threads):
        from forerun.server.replicas.deployment import deployed

        with deployed(config, options) as service:
            yield service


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

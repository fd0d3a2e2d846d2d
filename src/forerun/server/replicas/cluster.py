"""Joins a Ray cluster, or starts a private one that listens only on loopback."""

import contextlib
import importlib
import ipaddress
import logging
import os
import secrets
import site
import socket
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from forerun.errors import ResourceError

_QUIET: dict[str, Any] = {"logging_level": logging.CRITICAL}
# The object store carries only requests and their events. Ray's default is a third of the memory.
_OBJECT_STORE_BYTES = 512 << 20


@contextlib.contextmanager
def connected(address: str | None, cpus: int) -> Iterator[None]:
    """Connects to Ray. Enter it before anything imports Ray, which reads os.environ on import."""
    with contextlib.ExitStack() as stack:
        try:
            if address:
                _join(address)
            else:
                _start(
                    cpus, Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="forerun-")))
                )
        except ResourceError:
            raise
        except Exception as error:  # Ray raises exceptions of any type
            reason = " ".join(str(error).split())[:200]
            action = f"reach Ray at {address}" if address else "start Ray"
            fix = "check --ray-address and RAY_AUTH_TOKEN" if address else "leave out --replicas"
            raise ResourceError(f"cannot {action} ({reason}); {fix}") from None
        import ray

        stack.callback(ray.shutdown)
        yield


def keep_replica_to_loopback() -> None:
    """Binds a replica's gRPC port to loopback. Ray binds every interface, with no setting."""
    replica = _replica_module()
    bind = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, _address: bind(server, "127.0.0.1:0")


def _replica_module() -> Any:
    """Returns Ray's private module that opens the gRPC port. Any Ray version may change it."""
    try:
        replica = importlib.import_module("ray.serve._private.replica")
    except ImportError:
        replica = None
    if not callable(getattr(replica, "add_port_to_grpc_server", None)):
        raise _exposure_error("its replicas")
    return replica


def _exposure_error(what: str) -> ResourceError:
    return ResourceError(
        f"this version of Ray cannot keep {what} to loopback, so other machines could reach them; "
        "run pip install 'ray[serve]==2.61.*', or leave out --replicas"
    )


def _join(address: str) -> None:
    host, _, port = address.rpartition("://")[2].rpartition(":")
    if port.isdigit():  # Ray itself would keep trying for a quarter of an hour
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    import ray

    ray.init(address, **_QUIET)


def _start(cpus: int, folder: Path) -> None:
    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # despite its name, this keeps Linux to loopback too
        RAY_AUTH_MODE="token",  # or any user of this machine could run code through it
        RAY_AUTH_TOKEN=secrets.token_hex(32),
    )
    import ray

    # Check for both kinds of exposed port before anything listens.
    if not ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback:
        raise _exposure_error("its own ports")
    _replica_module()
    # Even with its reporting off, Ray asks the clouds' metadata addresses where it is running,
    # unless its home holds this file.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    home = str(Path.home())
    quiet = {"PYTHONWARNINGS": "ignore"}  # Ray warns of its own deprecations
    with _environment({"HOME": str(folder), "PYTHONUSERBASE": site.getuserbase(), **quiet}):
        ray.init(
            "local",
            num_cpus=cpus,
            include_dashboard=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            runtime_env={"env_vars": {"HOME": home}},
            **_QUIET,
        )


@contextlib.contextmanager
def _environment(changes: Mapping[str, str]) -> Iterator[None]:
    """Sets environment variables until the context exits."""
    earlier = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name, value in earlier.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value

"""A Ray that cannot be kept to loopback is not started. Ray is a fake here."""

import os
import sys
from types import SimpleNamespace

import pytest

from forerun import ForerunError
from forerun.server.replicas import cluster

PRIVATE = "ray.serve._private.replica"


@pytest.fixture
def ray(monkeypatch):
    fake = SimpleNamespace(started=[], shutdown=lambda: None)
    fake.init = lambda address, **_: fake.started.append(address)
    fake.util = SimpleNamespace(get_node_ip_address=lambda: "127.0.0.1")
    replica = SimpleNamespace(add_port_to_grpc_server=lambda server, address: address)
    monkeypatch.setitem(sys.modules, "ray", fake)
    monkeypatch.setitem(sys.modules, PRIVATE, replica)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    return fake


def test_a_replica_binds_to_loopback(ray):
    with cluster.connected(None, 1):
        cluster.keep_replica_to_loopback()
    assert ray.started == ["local"]
    assert sys.modules[PRIVATE].add_port_to_grpc_server(None, "[::]:0") == "127.0.0.1:0"


@pytest.mark.parametrize("module", [SimpleNamespace(), None], ids=["renamed", "moved"])
def test_replicas_that_would_listen_everywhere(ray, monkeypatch, module):
    monkeypatch.setitem(sys.modules, PRIVATE, module)
    for start in (cluster.connected(None, 1).__enter__, cluster.keep_replica_to_loopback):
        with pytest.raises(ForerunError, match=r"^this version.*its replicas to loopback.*pip"):
            start()
    assert not ray.started


def test_a_ray_that_ignores_its_setting(ray):
    ray.util.get_node_ip_address = lambda: "192.0.2.1"
    with pytest.raises(ForerunError, match="own ports to loopback"), cluster.connected(None, 1):
        pass
    assert not ray.started

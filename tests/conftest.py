import os

import pytest
from hypothesis import HealthCheck, settings

from checkpoints import make_checkpoint
from forerun.utils.machine import may_have_gpu

# Test files run side by side, and PyTorch's idle threads would spin against each other.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
if not may_have_gpu():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["FORERUN_CACHE"] = str(tmp_path_factory.mktemp("packed"))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache for one test."""
    monkeypatch.setenv("FORERUN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def roomy(tmp_path_factory):
    """The tiny model with a long context."""
    return make_checkpoint(tmp_path_factory.mktemp("roomy"), max_position_embeddings=8192)


@pytest.fixture(scope="session")
def tiny_sibling(tmp_path_factory):
    """The tiny model with disturbed weights: it guesses right about half of the time."""
    return make_checkpoint(tmp_path_factory.mktemp("sibling"), noise=0.01)

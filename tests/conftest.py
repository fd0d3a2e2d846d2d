import copy
import functools
import gc
import os

import pytest
from hypothesis import HealthCheck, settings

import without_torch
from checkpoints import make_checkpoint
from dialects import DIALECTS, make_speaker
from families import ALL_FAMILIES
from forerun.chat.templates.template_sandbox import hold_worker
from forerun.system.gpu_drivers import may_have_gpu
from special_models import make_coder, make_embedder
from systems import skip_the_launcher

skip_the_launcher()
gc.set_threshold(20_000)  # by default, collections took a tenth of a worker's time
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

# Each worker takes whole files. These start first, or one worker would end the run alone.
LONGEST_FIRST = [
    "server/test_replicas.py",
    "speculation/test_distributions.py",
    "training/",
    "learning/",
    "engine/test_exactness.py",
    "backends/test_torch_backend.py",
    "server/",
    "backends/",
]


def pytest_configure(config):
    if not without_torch.HAS_TORCH:
        config.pluginmanager.register(without_torch)


def pytest_collection_modifyitems(items):
    def place(item):
        matches = [f"/tests/{start}" in item.path.as_posix() for start in LONGEST_FIRST]
        return [*matches, True].index(True)

    items.sort(key=place)


def pytest_collection_finish():
    """With PyTorch and transformers imported, each full collection would take about a second."""
    gc.freeze()


@pytest.fixture(scope="module", autouse=True)
def cheap_collections():
    """Closing an `LLM` collects garbage, and would walk all that earlier files have imported."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["FORERUN_CACHE"] = str(tmp_path_factory.mktemp("packed"))


@pytest.fixture(scope="session", autouse=True)
def one_template_worker(request):
    """Starting a worker takes longer than loading a tiny model."""
    hold_worker(request.session)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache for one test."""
    monkeypatch.setenv("FORERUN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def checkpoint_of(tmp_path_factory):
    """Makes a family's checkpoint when it is first wanted. Tests share it."""

    @functools.cache
    def make(name):
        folder, config = tmp_path_factory.mktemp("family"), copy.deepcopy(ALL_FAMILIES[name])
        return make_checkpoint(folder, name.partition("+")[0], **config)

    return make


@pytest.fixture(scope="session")
def roomy(tmp_path_factory):
    """The tiny model with a long context."""
    return make_checkpoint(tmp_path_factory.mktemp("roomy"), max_position_embeddings=8192)


@pytest.fixture(scope="session")
def tiny_sibling(tmp_path_factory):
    """The tiny model with disturbed weights: it guesses right about half of the time."""
    return make_checkpoint(tmp_path_factory.mktemp("sibling"), noise=0.01)


@pytest.fixture(scope="session")
def coder(tmp_path_factory):
    return make_coder(tmp_path_factory.mktemp("coder"))


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    make_embedder(folder := tmp_path_factory.mktemp("embedder") / "embedder")
    return folder


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """An empty cache of the hub, for this process and its children, and no network."""
    for name, value in (("HF_HUB_CACHE", str(tmp_path / "hub")), ("HF_HUB_OFFLINE", "1")):
        monkeypatch.setenv(name, value)
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
    return tmp_path / "hub"


@pytest.fixture(scope="session")
def speakers(tmp_path_factory):
    """A checkpoint for each kind of tokenizer."""
    return {name: make_speaker(tmp_path_factory.mktemp("speaker"), name) for name in DIALECTS}

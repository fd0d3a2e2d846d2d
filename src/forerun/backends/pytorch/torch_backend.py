"""The backend over a loaded transformers model."""

import logging
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from forerun.backends.base import CHUNK_TOKENS, PAGE_SLOTS
from forerun.backends.host_result import HostResult
from forerun.backends.pass_result import PassResult
from forerun.backends.pytorch.chain_runner import ChainRunner
from forerun.backends.pytorch.device_hidden_states import DeviceHiddenStates
from forerun.backends.pytorch.device_result import DeviceResult
from forerun.backends.pytorch.devices import GPU_CHUNK_TOKENS, agreement_tolerance, dtype_name
from forerun.backends.pytorch.network import quietly, refusing
from forerun.backends.pytorch.paged_runner import PagedRunner, copy_kv
from forerun.backends.pytorch.products import choose_products
from forerun.backends.pytorch.reference import reference_logits
from forerun.backends.pytorch.taps import Taps
from forerun.backends.segments import PagedSegment, Segment, TokenTree, paged, store_hidden_states
from forerun.errors import ModelError, ResourceError
from forerun.kv.manager import KvManager
from forerun.kv.pages import PagePool
from forerun.models.unrunnable import cannot_roll_back
from forerun.utils.arrays import Floats
from forerun.utils.bugs import one_line

_log = logging.getLogger("forerun")


def is_accelerator(device: torch.device) -> bool:
    return device.type != "cpu"


class TorchBackend:
    """A transformers model. On an accelerator, shapes are static and logits stay on the device."""

    exact = False
    padded_sizes: Sequence[int] = ()

    def __init__(
        self, name: str, network: Any, context: int, pages: int, max_idle: int | None
    ) -> None:
        self.context = context
        self.vocabulary = int(network.get_output_embeddings().weight.shape[0])
        pool = PagePool(pages, PAGE_SLOTS, max_idle=max_idle)
        self._taps = Taps(network)
        self._network, self._accelerated = network, is_accelerator(network.device)
        self.chunk_tokens = GPU_CHUNK_TOKENS if self._accelerated else CHUNK_TOKENS
        device_names = ", ".join(sorted({str(weights.device) for weights in network.parameters()}))
        self.description = f"PyTorch {dtype_name(network.dtype)} on {device_names}"

        with torch.no_grad(), quietly():
            if network.device.type == "cpu":
                choose_products(network)
            self.runner = self._checked_runner(name, pages * PAGE_SLOTS)
        # Without this, the weights would stay in memory until the next full garbage collection.
        weakref.finalize(self, self.runner.close).atexit = False
        hidden_store = DeviceHiddenStates(
            self._taps.layers, pages * PAGE_SLOTS, self._taps.width, network.device
        )
        self.kv = KvManager(pool, partial(copy_kv, self.runner.caches), hidden_store)
        self.bytes_per_pass = sum(int(weights.nbytes) for weights in network.parameters())
        self.kv_share = sum(cache[0].nbytes for cache in self.runner.caches) / self.bytes_per_pass

    @torch.no_grad()
    def forward(self, segments: Sequence[Segment]) -> PassResult:
        taps = self.kv.hidden.taps
        try:
            with self._taps.recording(taps):
                logits = self.runner(paged(self.kv, segments))
        except torch.OutOfMemoryError:
            raise MemoryError from None
        if taps:
            rows = sum(segment.rows for segment in segments)
            store_hidden_states(self.kv, segments, self._taps.hidden_states(rows))
        # A captured graph would overwrite the logits in its next pass.
        return DeviceResult(logits.clone()) if self._accelerated else HostResult(logits.numpy())

    def table(self, role: str) -> Floats:
        side = "input" if role == "embedding" else "output"
        weights = getattr(self._network, f"get_{side}_embeddings")().weight
        values: Floats = weights.to("cpu", torch.float32, copy=True).numpy()
        return values

    def _checked_runner(self, name: str, slots: int) -> PagedRunner | ChainRunner:
        """The first runner whose logits for a prompt and a tree match the model's own."""
        network = self._network
        text = [token % self.vocabulary for token in (11, 97, 31, 5, 73)]
        with refusing(name):
            expected = reference_logits(network, text)[3:]
        if not expected.isfinite().all():
            raise ModelError(f"{name} gives logits that are not finite; try another --precision")
        tolerance = agreement_tolerance(network.dtype)
        tree = TokenTree([text[0], *text[3:]], [-1, -1, 1])
        failure: Exception | None = None
        for make in (
            partial(PagedRunner, network, slots, self._accelerated),
            partial(ChainRunner, network, slots),
        ):
            runner = None
            try:
                runner = make()
                runner([PagedSegment(TokenTree.chain(text[:3]), [0], 0, 0)])
                found = runner([PagedSegment(tree, [0], 3, 2)])[:2]
                if runner.caches and (found - expected).std() <= tolerance * expected.std():
                    if failure and self._accelerated:
                        _log.warning("%s runs a chain at a time, after %s", name, one_line(failure))
                    return runner
            except torch.OutOfMemoryError:
                raise ResourceError(f"{name} and its KV do not fit; set a lower --memory") from None
            except Exception as error:  # a model that was not written for this may fail in any way
                failure = error
            if runner:
                runner.close()
        if failure:
            raise ModelError(
                f"{name} failed on {network.device} with {one_line(failure)}; if its architecture "
                "keeps more than a KV cache, it cannot be rolled back after a wrong guess; "
                "otherwise try another --precision or --device"
            ) from failure
        raise cannot_roll_back(name, network.config.model_type)

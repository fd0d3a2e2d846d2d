"""An EAGLE-3 draft head on PyTorch."""

from collections.abc import Iterable, Sequence
from functools import partial

import torch

from forerun.backends.base import CHUNK_TOKENS, PAGE_SLOTS
from forerun.backends.host_result import HostResult
from forerun.backends.pass_result import PassResult
from forerun.backends.pytorch.device_result import DeviceResult
from forerun.backends.pytorch.devices import dtype_name
from forerun.backends.pytorch.head_network import DraftHeadNetwork
from forerun.backends.pytorch.paged_runner import Pass, copy_kv, new_cache
from forerun.backends.pytorch.plan import plan_pass
from forerun.backends.pytorch.torch_backend import is_accelerator
from forerun.backends.segments import Segment, paged
from forerun.kv.manager import KvManager
from forerun.kv.pages import PagePool
from forerun.utils.arrays import Array


class TorchDraftHead:
    """An EAGLE-3 draft head on PyTorch. `token_ids` has the target's token id for each output."""

    exact = False
    chunk_tokens = CHUNK_TOKENS
    padded_sizes: Sequence[int] = ()

    def __init__(
        self, network: DraftHeadNetwork, token_ids: torch.Tensor, context: int, pages: PagePool
    ) -> None:
        spec = self.spec = network.spec
        self.vocabulary, self.context = spec.vocabulary, context
        self.description = f"PyTorch {dtype_name(network.dtype)} on {network.device}"
        self._network, self._token_ids = network, token_ids.to(network.device)
        self._slots = pages.total * PAGE_SLOTS
        like = network.roles["fuse"].new_empty((1, spec.attention.kv_heads, 0, spec.head_dim))
        self._caches = new_cache(like, self._slots), new_cache(like, self._slots)
        self.kv = KvManager(pages, partial(copy_kv, self._caches))
        read = [weights for role, weights in network.roles.items() if role != "embedding"]
        self.bytes_per_pass = sum(weights.nbytes for weights in read)
        self.kv_share = 2 * self._caches[0][0].nbytes / self.bytes_per_pass

    @torch.no_grad()
    def fuse(self, taps: Array) -> torch.Tensor:
        return self._network.fuse(self._joined([taps]))

    @torch.no_grad()
    def forward(
        self, segments: Sequence[Segment], states: Sequence[Array] = (), nearby: Iterable[int] = ()
    ) -> PassResult:
        network, spec = self._network, self.spec
        plan = plan_pass(paged(self.kv, segments), self._slots, False, network.device)
        tokens = plan.tokens[0]
        blank = self._caches[0].new_zeros((len(tokens), spec.hidden))
        joined, residual = network.join(tokens, self._joined(states or [blank]))
        query, key, value = (
            network.project(role, joined, plan.positions[0]) for role in ("query", "key", "value")
        )
        attended = Pass(plan).attend(self._caches, query, key, value, spec.attention.window, {})
        rows = plan.outputs[: sum(segment.outputs for segment in segments)]
        finals, next_hidden = network.finish(residual[rows], attended[0, rows].flatten(1))
        logits = torch.full((len(rows), self.vocabulary), -torch.inf, device=network.device)
        logits[:, self._token_ids] = network.scores(finals).float()
        if is_accelerator(network.device):
            return DeviceResult(logits, next_hidden)
        return HostResult(logits.numpy(), next_hidden)

    def _joined(self, arrays: Sequence[Array]) -> torch.Tensor:
        """Concatenates arrays on this device. The target may be on another backend or device."""
        device, dtype = self._network.device, self._network.dtype
        return torch.cat([torch.as_tensor(array).to(device, dtype) for array in arrays])

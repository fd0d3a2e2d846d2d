"""An EAGLE-3 draft head on the Triton kernels."""

from collections.abc import Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from forerun.backends.base import PAGE_SLOTS
from forerun.backends.pass_result import PassResult
from forerun.backends.pytorch.device_result import DeviceResult
from forerun.backends.pytorch.devices import GPU_CHUNK_TOKENS, dtype_name, on_device
from forerun.backends.pytorch.head_network import DraftHeadNetwork
from forerun.backends.segments import Segment, paged
from forerun.backends.triton import matmul, ranking
from forerun.backends.triton.graphs import PADDED_SIZES, Graphs, padded_size
from forerun.backends.triton.layer_stack import LayerStack
from forerun.backends.triton.norms import add_and_normalise
from forerun.backends.triton.paged_attention import tile_rows
from forerun.backends.triton.triton_backend import embedded, output_rows
from forerun.kv.manager import KvManager
from forerun.kv.pages import PagePool
from forerun.utils.arrays import Array


class TritonDraftHead:
    """An EAGLE-3 draft head on Triton. `token_ids` has the target's token id for each output."""

    exact = False  # `fuse` is an ordinary torch product, which can change only draft tokens
    chunk_tokens = GPU_CHUNK_TOKENS
    padded_sizes: Sequence[int] = PADDED_SIZES

    def __init__(
        self, network: DraftHeadNetwork, token_ids: Tensor, context: int, pool: PagePool
    ) -> None:
        spec = self.spec = network.spec
        self.vocabulary, self.context = spec.vocabulary, context
        self.description = f"Triton {dtype_name(network.dtype)} on {network.device}"
        self._network, self._token_ids = network, token_ids.to(network.device)
        unread = ("embedding", "fuse")
        self.bytes_per_pass = sum(
            w.nbytes for role, w in network.roles.items() if role not in unread
        )
        self._stack = LayerStack(spec, network.roles, pool.total * PAGE_SLOTS, context, context)
        self.kv_share = self._stack.slot_bytes / self.bytes_per_pass
        self.kv = KvManager(pool, self._stack.copy_later)
        # The captured graphs read their input hidden states from this buffer.
        self._hidden_inputs = torch.zeros((PADDED_SIZES[-1], spec.hidden), device=network.device)
        self._graphs = Graphs(tile_rows(spec.attention), network.device)
        with on_device(network.device):
            self._graphs.capture(partial(self._body, self._hidden_inputs))

    def fuse(self, taps: Array) -> Tensor:
        network = self._network
        return network.fuse(torch.as_tensor(taps).to(network.device, network.dtype)).float()

    def forward(
        self, segments: Sequence[Segment], states: Sequence[Array] = (), nearby: Iterable[int] = ()
    ) -> PassResult:
        rows = sum(segment.rows for segment in segments)
        size, inputs = padded_size(rows), self._hidden_inputs
        with on_device(self._network.device):
            if size > len(inputs):
                inputs = inputs.new_zeros((size, self.spec.hidden))
            if states:
                torch.cat(list(states), out=inputs[:rows])
            self._stack.copy_now()
            body = partial(self._body, inputs)
            layout, finals, next_hidden = self._graphs.run(body, paged(self.kv, segments), size)
            picked = output_rows(layout, size, segments)
            lm_head = matmul.Matrix(self._network.roles["head"])
            logits = matmul.logits(finals, picked, lm_head, self.vocabulary, self._token_ids)
            return DeviceResult(logits, next_hidden.index_select(0, picked), ranking.summarise)

    def _body(self, hidden: Tensor, layout: Tensor, size: int) -> tuple[Tensor, Tensor]:
        roles, epsilon = self._network.roles, self.spec.norm_epsilon
        tokens, residual = embedded(roles["embedding"], layout, size), hidden[:size].clone()
        halves = [
            add_and_normalise(values, None, roles[role], epsilon)
            for values, role in ((tokens, "0.attention_norm"), (residual, "0.state_norm"))
        ]
        if self.spec.attention.norm_before_residual:
            residual = halves[1].to(torch.float32, copy=True)
        finals = self._stack.run(residual, layout, None, torch.cat(halves, 1))
        return finals, finals.float() if self.spec.norm_output else residual

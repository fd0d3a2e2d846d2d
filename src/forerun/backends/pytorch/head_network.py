"""An EAGLE-3 draft head's arithmetic, except attention, shared by drafting and training."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from forerun.models.eagle3 import DraftHeadSpec


class DraftHeadNetwork(torch.nn.Module):
    """A draft head's weights, by role. Tensor arguments have a row for each token."""

    def __init__(self, spec: DraftHeadSpec, tensors: Mapping[str, Tensor], context: int) -> None:
        super().__init__()
        self.spec = spec
        self.roles = {role: torch.nn.Parameter(tensor) for role, tensor in tensors.items()}
        for role, weights in self.roles.items():
            self.register_parameter(f"weights_{role}".replace(".", "_"), weights)
        self.device, self.dtype = tensors["fuse"].device, tensors["fuse"].dtype
        frequencies = spec.attention.rope.for_context(context)
        self._frequencies = torch.tensor(frequencies, dtype=torch.float32, device=self.device)

    def fuse(self, taps: Tensor) -> Tensor:
        if roles := self.spec.tap_norms:
            parts = zip(roles, taps.chunk(len(roles), 1), strict=True)
            taps = torch.cat([self._norm(role, part) for role, part in parts], 1)
        return self._product("fuse", taps)

    def join(self, tokens: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Returns attention's input, made from tokens and hidden states, and the residual."""
        embeddings = self._norm("0.attention_norm", self.roles["embedding"][tokens])
        normalised = self._norm("0.state_norm", hidden)
        residual = normalised if self.spec.attention.norm_before_residual else hidden
        return torch.cat([embeddings, normalised], 1), residual

    def project(self, role: str, joined: Tensor, positions: Tensor) -> Tensor:
        """Computes queries, keys or values, as [1, attention heads, rows, head size]."""
        heads = self._product(f"0.{role}", joined).unflatten(1, (-1, self.spec.head_dim))
        if f"0.{role}_norm" in self.roles:
            heads = self._norm(f"0.{role}_norm", heads)
        return (heads if role == "value" else self._rope(heads, positions)).transpose(0, 1)[None]

    def finish(self, residual: Tensor, attended: Tensor) -> tuple[Tensor, Tensor]:
        """Finishes the layer. Returns the LM head's input, and the next step's hidden state."""
        hidden = residual + self._product("0.output", attended)
        inputs = self._norm("0.mlp_norm", hidden)
        gated = functional.silu(self._product("0.gate", inputs)) * self._product("0.up", inputs)
        hidden = hidden + self._product("0.down", gated)
        finals = self._norm("final_norm", hidden)
        return finals, finals if self.spec.norm_output else hidden

    def scores(self, finals: Tensor) -> Tensor:
        return self._product("head", finals)

    def _product(self, role: str, inputs: Tensor) -> Tensor:
        return functional.linear(inputs, self.roles[role], self.roles.get(f"{role}.bias"))

    def _norm(self, role: str, values: Tensor) -> Tensor:
        weights = self.roles[role]
        return functional.rms_norm(values, weights.shape, weights, self.spec.norm_epsilon)

    def _rope(self, heads: Tensor, positions: Tensor) -> Tensor:
        angles, pairs = positions[:, None, None] * self._frequencies, len(self._frequencies)
        magnitude = self.spec.attention.rope.magnitude
        cos, sin = ((magnitude * part).to(heads.dtype) for part in (angles.cos(), angles.sin()))
        first, second, rest = heads.split([pairs, pairs, heads.shape[2] - 2 * pairs], 2)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], 2)

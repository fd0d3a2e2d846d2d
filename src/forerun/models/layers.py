"""What a layer is made of: a mixer, through which a token sees earlier ones, and a feed-forward.

Each block lists its tensors by role, which is all that the layout and the readers of files need.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeAlias

from forerun.models.rope import Rope

Activation: TypeAlias = Literal["silu", "gelu"]


@dataclass(frozen=True, kw_only=True)
class Attention:
    """Grouped-query attention."""

    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    score_scale: float
    rope: Rope
    window: int  # the positions that a token sees, its own included; 0 is all
    head_norms: bool  # of each query and key, before RoPE
    output_norm: bool  # before the result joins the residual
    # An EAGLE-3 head reads a state beside each embedding, and keeps the state as its residual.
    reads_state: bool = False
    norm_before_residual: bool = False
    # A block drafter's rows may see the later ones of their block, and share the first's window.
    bidirectional: bool = False
    shared_window: bool = False

    @property
    def norms(self) -> dict[str, int]:
        return (
            {"attention_norm": self.hidden}
            | dict.fromkeys(["query_norm", "key_norm"] * self.head_norms, self.head_dim)
            | dict.fromkeys(["attention_out_norm"] * self.output_norm, self.hidden)
            | dict.fromkeys(["state_norm"] * self.reads_state, self.hidden)
        )

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        inputs = 2 * self.hidden if self.reads_state else self.hidden
        return {
            "query": (queries, inputs),
            "key": (keys, inputs),
            "value": (keys, inputs),
            "output": (self.hidden, queries),
        }


@dataclass(frozen=True, kw_only=True)
class GatedMlp:
    """The dense feed-forward: down(activation(gate(x)) * up(x))."""

    hidden: int
    intermediate: int
    activation: Activation
    output_norm: bool

    @property
    def norms(self) -> dict[str, int]:
        return dict.fromkeys(["mlp_norm", *["mlp_out_norm"] * self.output_norm], self.hidden)

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        widening = self.intermediate, self.hidden
        return {"gate": widening, "up": widening, "down": (self.hidden, self.intermediate)}


Mixer: TypeAlias = Attention
FeedForward: TypeAlias = GatedMlp


@dataclass(frozen=True)
class Layer:
    mixer: Mixer
    feed_forward: FeedForward
    biased: tuple[str, ...]  # the roles of the matrices that have a bias

    @property
    def norms(self) -> dict[str, int]:
        """Sizes, by role."""
        return self.mixer.norms | self.feed_forward.norms

    @cached_property
    def matrices(self) -> dict[str, tuple[int, int]]:
        """Outputs and inputs, by role."""
        return self.mixer.matrices | self.feed_forward.matrices

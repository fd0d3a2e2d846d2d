"""What a layer is made of: a mixer, through which a token sees earlier ones, and a feed-forward.

Each sublayer lists its tensors by role, which is all that the layout and the file readers need.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeAlias

from forerun.models.rope import Rope
from forerun.models.streams import NgramEmbedding, StreamGate

Activation: TypeAlias = Literal["silu", "gelu", "clamped"]
# Shapes by role. A matrix is (outputs, inputs), and a stack of experts (experts, outputs, inputs).
Shapes: TypeAlias = dict[str, tuple[int, ...]]


def _optional_vectors(**sizes: int) -> Shapes:
    """Vector shapes by role, leaving out the roles whose size is 0."""
    return {role: (int(size),) for role, size in sizes.items() if size}


@dataclass(frozen=True, kw_only=True)
class Indexer:
    """Sparse attention: chooses the runs of earlier tokens that a token attends to."""

    heads: int
    head_dim: int
    block: int  # tokens in a run
    chosen: int  # runs that a token attends to


@dataclass(frozen=True, kw_only=True)
class DynamicConvolution:
    """DFlash 2's convolutions along a draft block, before and after a sublayer."""

    hidden: int
    taps: int  # the kernel size
    groups: int  # of channels, to whose kernels each token adds an offset of its own

    def vectors(self, role: str) -> Shapes:
        return {f"{role}_base": (2, self.taps, self.hidden)}

    def matrices(self, role: str) -> Shapes:
        return {role: (2 * self.taps * self.groups, self.hidden)}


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
    head_norms: bool  # QK-norm: each query and key is normalised before RoPE
    output_norm: bool  # a norm before the result is added to the residual
    keeps_only_window: bool = False  # KV is in the recurrent state, not in the pages
    quantises_kv: bool = False  # to 8 bits, in the pages
    gated: bool = False  # the query projection also yields gates for each head's output
    sinks: bool = False
    norms_values: bool = False
    keys_as_values: bool = False
    kv_layer: int | None = None  # the layer whose KV it reads, if it has none
    # An EAGLE-3 head reads a hidden state beside each embedding, and uses it as the residual.
    reads_state: bool = False
    norm_before_residual: bool = False
    # A block drafter's rows may see later rows of the draft block, and share the anchor's window.
    bidirectional: bool = False
    shared_window: bool = False
    convolution: DynamicConvolution | None = None
    indexer: Indexer | None = None

    @property
    def index_dim(self) -> int:
        return self.indexer.head_dim if self.indexer else 0

    @property
    def vectors(self) -> Shapes:
        return _optional_vectors(
            attention_norm=self.hidden,
            query_norm=self.head_dim * self.head_norms,
            key_norm=self.head_dim * self.head_norms * (self.kv_layer is None),
            attention_out_norm=self.hidden * self.output_norm,
            state_norm=self.hidden * self.reads_state,
            sinks=self.heads * self.sinks,
            index_query_norm=self.index_dim,
            index_key_norm=self.index_dim,
        ) | (self.convolution.vectors("attention_conv") if self.convolution else {})

    @property
    def matrices(self) -> Shapes:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        inputs = 2 * self.hidden if self.reads_state else self.hidden
        kv_roles = ["key"] if self.keys_as_values else ["key", "value"]
        index = {"index_query": self.indexer.heads, "index_key": 1} if self.indexer else {}
        return {
            "query": (queries * (1 + self.gated), inputs),
            **dict.fromkeys(kv_roles if self.kv_layer is None else [], (keys, inputs)),
            **{role: (heads * self.index_dim, inputs) for role, heads in index.items()},
            "output": (self.hidden, queries),
            **(self.convolution.matrices("attention_conv") if self.convolution else {}),
        }


@dataclass(frozen=True, kw_only=True)
class DeltaNet:
    """The Gated DeltaNet, which keeps a matrix for each value head in place of KV."""

    hidden: int
    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int
    taps: int  # the convolution's kernel size
    tiled: bool  # value head j uses key head j % key_heads; else adjacent value heads share one
    sigmoid_gate: bool = False  # else the output gate is SiLU

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def vectors(self) -> Shapes:
        return {
            "attention_norm": (self.hidden,),
            "delta_gain": (self.value_dim,),  # the weights of each value head's output norm
            "delta_taps": (self.channels, self.taps),
            "decay_bias": (self.value_heads,),
            "decay_scale": (self.value_heads,),  # negative
        }

    @property
    def matrices(self) -> Shapes:
        keys, values = self.key_heads * self.key_dim, self.value_heads * self.value_dim
        return {
            **dict.fromkeys(("delta_query", "delta_key"), (keys, self.hidden)),
            **dict.fromkeys(("delta_value", "delta_gate"), (values, self.hidden)),
            **dict.fromkeys(("delta_rate", "delta_decay"), (self.value_heads, self.hidden)),
            "delta_output": (self.hidden, values),
        }


@dataclass(frozen=True, kw_only=True)
class ShortConvolution:
    """A gated convolution over the last few tokens."""

    hidden: int
    taps: int  # the kernel size
    biased: bool

    @property
    def vectors(self) -> Shapes:
        shapes = _optional_vectors(attention_norm=self.hidden, conv_bias=self.hidden * self.biased)
        return shapes | {"conv_taps": (self.hidden, self.taps)}

    @property
    def matrices(self) -> Shapes:
        return {"conv_input": (3 * self.hidden, self.hidden), "conv_output": (self.hidden,) * 2}


@dataclass(frozen=True, kw_only=True)
class GatedMlp:
    """The dense feed-forward: down(activation(gate(x)) * up(x))."""

    hidden: int
    intermediate: int
    activation: Activation
    output_norm: bool
    convolution: DynamicConvolution | None = None

    @property
    def vectors(self) -> Shapes:
        norms = _optional_vectors(mlp_norm=self.hidden, mlp_out_norm=self.hidden * self.output_norm)
        return norms | (self.convolution.vectors("mlp_conv") if self.convolution else {})

    @property
    def matrices(self) -> Shapes:
        up_shape = self.intermediate, self.hidden
        shapes: Shapes = {"gate": up_shape, "up": up_shape, "down": up_shape[::-1]}
        return shapes | (self.convolution.matrices("mlp_conv") if self.convolution else {})


@dataclass(frozen=True, kw_only=True)
class Experts:
    """A mixture of gated MLPs, of which a router chooses a few for each token."""

    hidden: int
    intermediate: int
    count: int
    chosen: int  # active experts for each token (top-k)
    activation: Activation
    limit: float = 0  # where the clamped activation clamps
    slope: float = 0  # the factor inside the clamped activation's sigmoid
    sigmoid: bool = False  # whether routing weights come from a sigmoid, not a softmax
    normalised: bool = True  # the chosen experts' weights sum to one
    scale: float = 1
    choice_bias: bool = False
    shared: int = 0  # the width of the shared expert, which every token uses; 0 if none
    shared_gate: bool = False
    # As in Gemma 4, each part has norms before and after it, and each expert a scale.
    own_norms: bool = False
    four_bit: bool = False  # the checkpoint stores the experts as MXFP4

    @property
    def vectors(self) -> Shapes:
        norms = ("router", "experts", "experts_out", "shared_out", "mlp_out") * self.own_norms
        return _optional_vectors(
            mlp_norm=self.hidden,
            **{f"{part}_norm": self.hidden for part in norms},
            choice_bias=self.count * self.choice_bias,
            expert_scales=self.count * self.own_norms,
        )

    @property
    def matrices(self) -> Shapes:
        def mlp(width: int) -> Shapes:
            up_shape = width, self.hidden
            return {"gate": up_shape, "up": up_shape, "down": up_shape[::-1]}

        return {
            **(mlp(self.shared) if self.shared else {}),
            **({"shared_gate": (1, self.hidden)} if self.shared_gate else {}),
            "router": (self.count, self.hidden),
            **{
                f"expert_{role}": (self.count, *shape)
                for role, shape in mlp(self.intermediate).items()
            },
        }


@dataclass(frozen=True, kw_only=True)
class LayerEmbedding:
    """Gemma 4's per-layer embedding: feeds a layer its slice of a second token embedding."""

    hidden: int
    size: int

    @property
    def vectors(self) -> Shapes:
        return {"layer_out_norm": (self.hidden,)}

    @property
    def matrices(self) -> Shapes:
        return {
            "layer_gate": (self.size, self.hidden),
            "layer_projection": (self.hidden, self.size),
        }


Mixer: TypeAlias = Attention | DeltaNet | ShortConvolution
FeedForward: TypeAlias = GatedMlp | Experts
Sublayer: TypeAlias = Mixer | FeedForward | LayerEmbedding | StreamGate | NgramEmbedding


@dataclass(frozen=True)
class Layer:
    mixer: Mixer
    feed_forward: FeedForward
    biased: tuple[str, ...]  # the roles of the matrices that have a bias
    embedding: LayerEmbedding | None = None
    scaled: bool = False  # a scalar multiplies the residual at the layer's end
    # One gate for the mixer and one for the feed-forward, in place of their norms.
    gates: tuple[StreamGate, ...] = ()
    ngrams: NgramEmbedding | None = None

    @property
    def sublayers(self) -> list[Sublayer]:
        in_order = self.ngrams, *self.gates[:1], self.mixer, *self.gates[1:], self.feed_forward
        return [sublayer for sublayer in (*in_order, self.embedding) if sublayer]

    @cached_property
    def vectors(self) -> Shapes:
        shapes = {
            role: shape for sublayer in self.sublayers for role, shape in sublayer.vectors.items()
        }
        if self.gates:
            del shapes["attention_norm"], shapes["mlp_norm"]
        return shapes | _optional_vectors(layer_scale=self.scaled)

    @cached_property
    def matrices(self) -> Shapes:
        return {
            role: shape for sublayer in self.sublayers for role, shape in sublayer.matrices.items()
        }

    @property
    def active_parameters(self) -> int:
        """The matrix weights that one token uses, counting only the chosen experts."""
        chosen = self.feed_forward.chosen if isinstance(self.feed_forward, Experts) else 1
        shapes = self.matrices.values()
        return sum(math.prod(shape[-2:]) * (chosen if len(shape) > 2 else 1) for shape in shapes)

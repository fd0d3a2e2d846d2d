"""Llama, which includes SmolLM2. Every other family states how it differs from Llama."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

from forerun.errors import Unsupported
from forerun.models.config_reader import ConfigReader
from forerun.models.layers import (
    Activation,
    Attention,
    Experts,
    FeedForward,
    GatedMlp,
    Layer,
    Mixer,
)
from forerun.models.rope import Rope
from forerun.utils.checks import refuse

MAX_HEAD_DIM = 4096  # also bounds head counts and other small sizes
MAX_CONV_TAPS = 16  # a convolution's kernel size
_MAX_EXPERTS = 4096  # in one layer
_MAX_ACTIVE_EXPERTS = 64  # for one token


class Scales(NamedTuple):
    """The multipliers of a model's embedding, of each sublayer's output, and of its logits."""

    embedding: float = 1
    branch: float = 1
    logits: float = 1
    logit_cap: float = 0  # the soft cap on logits; 0 if none


def expert_modules(prefix: str, *names: str) -> dict[str, tuple[str, ...]]:
    """Module names for the experts' gate, up and down: `names` in each expert, or two stacks."""
    stacks = "gate_up_proj", "gate_up_proj", "down_proj"
    return {
        f"expert_{role}": (f"{prefix}.{{expert}}.{name}", f"{prefix}.{stack}")
        for role, name, stack in zip(("gate", "up", "down"), names, stacks, strict=True)
    }


class Llama:
    name = "llama"  # transformers' model_type
    wrapper = ""  # the model_type of a multimodal model with this family as its text_config
    defaults: ClassVar[Mapping[str, Any]] = {}  # for keys that a config leaves out
    # The module of each norm. Packed weights keep this order.
    norms: ClassVar[Mapping[str, str]] = {
        "attention_norm": "input_layernorm",
        "mlp_norm": "post_attention_layernorm",
    }
    # The module of each other role, where it differs from Llama's. A tuple lists alternatives.
    modules: ClassVar[Mapping[str, str | tuple[str, ...]]] = {}
    final_norm = "model.norm"
    epsilon_key = "rms_norm_eps"
    norm_offset = 0.0  # added to a checkpoint's norm weights
    scales_embedding = False
    # A config that sets one of these keys is unsupported.
    unsupported_keys: tuple[str, ...] = (
        "final_logit_softcapping",
        "attn_logit_softcapping",
        "use_bidirectional_attention",
    )

    def layers(self, config: ConfigReader) -> tuple[Layer, ...]:
        biased = self.biased(config)
        return tuple(
            Layer(mixer, self.feed_forward(config, layer), biased)
            for layer, mixer in enumerate(self.mixers(config))
        )

    def scales(self, config: ConfigReader) -> Scales:
        return Scales(config.size("hidden_size") ** 0.5 if self.scales_embedding else 1)

    def own_drafter(self, config: ConfigReader) -> Layer | None:
        """The layer for multi-token prediction, which a checkpoint may have."""
        return None

    def mixers(self, config: ConfigReader) -> Sequence[Mixer]:
        windowed = config.get("sliding_window")
        sliding = self.sliding(config) if windowed else [False for _ in config.layers]
        kinds = {slides: self.attention(config, slides) for slides in set(sliding)}
        return [
            kinds[slides] if has_rope else replace(kinds[slides], rope=Rope())
            for slides, has_rope in zip(sliding, config.uses_rope(), strict=True)
        ]

    def attention(self, config: ConfigReader, slides: bool) -> Attention:
        hidden = config.size("hidden_size")
        heads = config.size("num_attention_heads", highest=MAX_HEAD_DIM)
        kv_heads = config.size("num_key_value_heads", heads)
        head_dim = config.size("head_dim", hidden // heads, MAX_HEAD_DIM)
        if heads % kv_heads:
            raise refuse("num_key_value_heads", f"a divisor of the {heads} heads", kv_heads)
        return Attention(
            hidden=hidden,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            score_scale=config.number("query_pre_attn_scalar", head_dim, 1e-3, 1e9) ** -0.5,
            rope=config.rope(slides, head_dim),
            window=config.size("sliding_window") if slides else 0,
            head_norms="query_norm" in self.norms,
            output_norm="attention_out_norm" in self.norms,
        )

    def feed_forward(self, config: ConfigReader, layer: int) -> FeedForward:
        return GatedMlp(
            activation=self.activation(config),
            hidden=config.size("hidden_size"),
            intermediate=config.size("intermediate_size"),
            output_norm="mlp_out_norm" in self.norms,
        )

    def experts(
        self, config: ConfigReader, width_key: str, chosen_key: str = "num_experts_per_tok"
    ) -> Experts:
        count = config.size("num_local_experts", config.get("num_experts"), _MAX_EXPERTS)
        return Experts(
            hidden=config.size("hidden_size"),
            intermediate=config.size(width_key),
            count=count,
            chosen=config.size(chosen_key, highest=min(count, _MAX_ACTIVE_EXPERTS)),
            activation=self.activation(config),
        )

    def activation(self, config: ConfigReader) -> Activation:
        if (name := config.get("hidden_act", "silu")) not in ("silu", "swish"):
            raise Unsupported(f"the hidden_act {name!r:.40}")
        return "silu"

    def sliding(self, config: ConfigReader) -> list[bool]:
        """Whether each layer has a sliding window, given that the config states a window."""
        return [False for _ in config.layers]

    def biased(self, config: ConfigReader) -> tuple[str, ...]:
        """The roles of the matrices that have a bias."""
        attention = ("query", "key", "value", "output") * config.flag("attention_bias")
        return attention + ("gate", "up", "down") * config.flag("mlp_bias")

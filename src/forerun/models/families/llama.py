"""Llama, and so SmolLM2. Every other family states how it differs from this one."""

from collections.abc import Mapping
from typing import Any, ClassVar

from forerun.errors import Unsupported
from forerun.models.config_reader import ConfigReader
from forerun.models.layers import Activation, Attention, FeedForward, GatedMlp, Layer, Mixer
from forerun.models.rope import Rope
from forerun.utils.checks import refuse

_MAX_HEAD_DIM = 4096


class Llama:
    name = "llama"  # transformers' model_type
    defaults: ClassVar[Mapping[str, Any]] = {}  # for keys that a config leaves out
    # The module of each norm. Packed weights keep this order.
    norms: ClassVar[Mapping[str, str]] = {
        "attention_norm": "input_layernorm",
        "mlp_norm": "post_attention_layernorm",
    }
    fused = False  # a checkpoint has query, key and value in one tensor, and gate and up
    norm_offset = 0.0  # added to a checkpoint's norm weights
    scales_embedding = False

    def layers(self, config: ConfigReader) -> tuple[Layer, ...]:
        feed_forward, biased = self.feed_forward(config), self.biased(config)
        return tuple(Layer(mixer, feed_forward, biased) for mixer in self.mixers(config))

    def mixers(self, config: ConfigReader) -> list[Mixer]:
        hidden = config.size("hidden_size")
        heads = config.size("num_attention_heads", highest=_MAX_HEAD_DIM)
        kv_heads = config.size("num_key_value_heads", heads)
        head_dim = config.size("head_dim", hidden // heads, _MAX_HEAD_DIM)
        if heads % kv_heads:
            raise refuse("num_key_value_heads", f"a divisor of the {heads} heads", kv_heads)
        windowed = config.get("sliding_window")
        sliding = self.sliding(config) if windowed else [False for _ in config.layers]
        ropes = {slides: config.rope(slides, head_dim) for slides in set(sliding)}
        return [
            Attention(
                hidden=hidden,
                heads=heads,
                kv_heads=kv_heads,
                head_dim=head_dim,
                score_scale=config.number("query_pre_attn_scalar", head_dim, 1e-3, 1e9) ** -0.5,
                rope=ropes[slides] if turns else Rope(),
                window=config.size("sliding_window") if slides else 0,
                head_norms="query_norm" in self.norms,
                output_norm="attention_out_norm" in self.norms,
            )
            for slides, turns in zip(sliding, config.turning(), strict=True)
        ]

    def feed_forward(self, config: ConfigReader) -> FeedForward:
        return GatedMlp(
            activation=self.activation(config),
            hidden=config.size("hidden_size"),
            intermediate=config.size("intermediate_size"),
            output_norm="mlp_out_norm" in self.norms,
        )

    def activation(self, config: ConfigReader) -> Activation:
        if (name := config.get("hidden_act", "silu")) not in ("silu", "swish"):
            raise Unsupported(f"the hidden_act {name!r:.40}")
        return "silu"

    def sliding(self, config: ConfigReader) -> list[bool]:
        """Which layers have the window, given that the config states one."""
        return [False for _ in config.layers]

    def biased(self, config: ConfigReader) -> tuple[str, ...]:
        attention = ("query", "key", "value", "output") * config.flag("attention_bias")
        return attention + ("gate", "up", "down") * config.flag("mlp_bias")

"""Qwen4: Qwen3.5 with streams and sparse attention, and n-gram embeddings in MoE models."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from forerun.errors import Unsupported
from forerun.models import ngram_hashing
from forerun.models.config_reader import FULL, ConfigReader
from forerun.models.families.llama import MAX_CONV_TAPS, MAX_HEAD_DIM, Llama
from forerun.models.families.qwen3_5 import Qwen35Moe
from forerun.models.layers import Attention, FeedForward, Indexer, Layer, Mixer
from forerun.models.streams import NgramEmbedding, StreamGate
from forerun.utils.checks import check_integer, refuse

# Our own config keys: a GGUF file stores the hash's constants, not the settings that yield them.
MULTIPLIERS, SIZES = "ngram_multipliers", "ngram_sizes"
GATE_PARTS = {
    "norm": "hc_norm",
    "down": "input_mix_weight_down",
    "up": "input_mix_weight_up",
    "inject": "block_inject_weight",
}
_GATES = {"attention_mix": "attn_hyper_connection", "mlp_mix": "mlp_hyper_connection"}
_MAX_STREAMS = 32
_MAX_NGRAM = 16  # tokens
_MAX_HEADS = 256  # indexer heads, or hash heads of one n-gram table
_MAX_TABLES = 8  # layers with an n-gram table
_MAX_ROWS = 1 << 30  # in one n-gram table
_STREAM_AND_INDEXER_DEFAULTS = {
    "hc_count": 4,
    "hc_lowrank": 320,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}


class Qwen4Moe(Qwen35Moe):
    name, wrapper = "qwen4_moe_text", "qwen4_moe"
    defaults: ClassVar[Mapping[str, Any]] = {
        **Qwen35Moe.defaults,
        **_STREAM_AND_INDEXER_DEFAULTS,
        "indexer_n_heads": 4,
        "partial_rotary_factor": 1,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "ngram_size": 3,
        "heads_per_ngram": 8,
        "ngram_vocab_size_base": 20_000_000,
        "make_ngram_vocab_size_divisible_by": 128,
        "ple_conv_kernel_size": 4,
        "seed": 1234,
    }
    modules: ClassVar[Mapping[str, str | tuple[str, ...]]] = {
        **Qwen35Moe.modules,
        **{
            f"{gate}_{part}": f"{module}.{name}"
            for gate, module in _GATES.items()
            for part, name in GATE_PARTS.items()
        },
        **dict.fromkeys(("index_query", "index_key"), "self_attn.indexer.index_qk_proj"),
        "index_query_norm": "self_attn.indexer.q_layernorm",
        "index_key_norm": "self_attn.indexer.k_layernorm",
        **{f"ngram_{part}": f"ple.{part}_proj" for part in ("key", "value")},
        **{f"ngram_{part}_norm": f"ple.norm_{part}" for part in ("key", "query", "conv")},
        "ngram_taps": "ple.conv1d",
        "ngram_table": "ple.ple_embedding.ngram_embedding",
    }
    output_gates = ("silu", "swish", "sigmoid")

    def layers(self, config: ConfigReader) -> tuple[Layer, ...]:
        if (hidden := config.size("hidden_size", highest=1 << 16)) % 32:
            raise Unsupported("streams whose hidden_size is no multiple of 32")
        count, rank = config.size("hc_count", highest=_MAX_STREAMS), config.size("hc_lowrank")
        gates = tuple(
            StreamGate(name=name, hidden=hidden, count=count, rank=rank) for name in _GATES
        )
        layer_ids = sorted(set(config.indexes("ple_layer_ids") or ()))  # 1-based
        if len(layer_ids) > _MAX_TABLES or not all(
            layer_id - 1 in config.layers for layer_id in layer_ids
        ):
            raise refuse("ple_layer_ids", f"at most {_MAX_TABLES} layers, from 1", layer_ids)
        ngrams = {
            layer_id - 1: self.ngrams(config, table) for table, layer_id in enumerate(layer_ids)
        }
        return tuple(
            replace(layer, gates=gates, ngrams=ngrams.get(number))
            for number, layer in enumerate(super().layers(config))
        )

    def mixers(self, config: ConfigReader) -> Sequence[Mixer]:
        if isinstance(listed := config.get("layer_types"), list):
            listed = [FULL if kind == "indexed_attention" else kind for kind in listed]
        return super().mixers(config.with_overrides({"layer_types": listed}))

    def attention(self, config: ConfigReader, slides: bool) -> Attention:
        attention = super().attention(config, slides)
        size, block = (
            config.size("indexer_head_dim", highest=MAX_HEAD_DIM),
            config.size("indexer_compress_ratio"),
        )
        if config.size("indexer_kv_heads") > 1:
            raise Unsupported("indexer_kv_heads above 1")
        if size % 16 or size < 2 * len(attention.rope.for_context(1)):
            raise Unsupported(
                "an indexer_head_dim that is no multiple of 16, or too small for RoPE"
            )
        if (budget := config.size("indexer_budget")) % block:
            raise refuse("indexer_budget", f"a multiple of {block}", budget)
        heads = config.size("indexer_n_heads", highest=_MAX_HEADS)
        indexer = Indexer(heads=heads, head_dim=size, block=block, chosen=budget // block)
        return replace(attention, indexer=indexer)

    def feed_forward(self, config: ConfigReader, layer: int) -> FeedForward:
        experts = self.experts(config, "moe_intermediate_size")
        return replace(experts, normalised=config.flag("norm_topk_prob"))

    def ngrams(self, config: ConfigReader, table: int) -> NgramEmbedding:
        ngram_size = check_integer("ngram_size", config.get("ngram_size"), 2, _MAX_NGRAM)
        heads = (ngram_size - 1) * config.size("heads_per_ngram", highest=_MAX_HEADS // ngram_size)
        hidden, vocabulary = config.size("hidden_size"), config.size("vocab_size")
        if (width := config.size("ple_embed_dim", hidden)) % heads:
            raise refuse("ple_embed_dim", f"a multiple of the {heads} heads", width)
        min_size = config.size("ngram_vocab_size_base", highest=_MAX_ROWS // 8)
        seed = config.count("seed", 1 << 63)
        multipliers = config.indexes(MULTIPLIERS) or ngram_hashing.multipliers(
            seed, table, ngram_size, vocabulary
        )
        sizes = config.indexes(SIZES) or ngram_hashing.sizes(min_size, table, heads)
        unit = config.size("make_ngram_vocab_size_divisible_by", highest=_MAX_ROWS)
        rows = -(-sum(sizes) // unit) * unit
        if (
            (len(multipliers), len(sizes)) != (ngram_size, heads)
            or not all(sizes)
            or rows > _MAX_ROWS
        ):
            raise Unsupported("a table of n-grams that is too large, or does not fit its hash")
        eos = config.get("eos_token_id")
        return NgramEmbedding(
            hidden=hidden,
            streams=config.size("hc_count"),
            width=width,
            taps=config.size("ple_conv_kernel_size", highest=MAX_CONV_TAPS),
            multipliers=tuple(multipliers),
            sizes=tuple(sizes),
            rows=rows,
            boundary=check_integer(
                "eos_token_id",
                eos[0] if isinstance(eos, list) and eos else eos,
                0,
                vocabulary - 1,
            ),
        )

    def own_drafter(self, config: ConfigReader) -> Layer | None:
        """Returns None: Qwen4's MTP layer reads all streams, which no drafter supports."""
        return None


class Qwen4Exp(Qwen4Moe):
    name, wrapper = "qwen4_exp_text", "qwen4_exp"


class Qwen4(Qwen4Moe):
    name, wrapper = "qwen4_text", "qwen4"
    defaults: ClassVar[Mapping[str, Any]] = {**Qwen4Moe.defaults, "indexer_n_heads": 16}

    feed_forward = Llama.feed_forward

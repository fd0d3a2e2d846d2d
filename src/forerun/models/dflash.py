"""DFlash, DFlash 2 and DSpark drafters, as the configs of their makers describe them."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from enum import Enum
from typing import Any

from forerun.errors import Unsupported
from forerun.models.config_reader import MAX_DIMENSION, ConfigReader
from forerun.models.eagle3 import DraftHeadSpec
from forerun.models.families.llama import MAX_CONV_TAPS, Scales
from forerun.models.layers import Attention, DynamicConvolution, GatedMlp, Layer
from forerun.models.spec import ModelSpec, read_spec
from forerun.utils.checks import check_integer, refuse

_MAX_TAPS = 16  # target layers whose hidden states are read
_MAX_BLOCK_SIZE = 64  # tokens in a draft block
_GEMMA = "Gemma4DSparkModel"
_DFLASH_2 = ("DFlash2DraftModel", "dflash2")
# All others have Qwen3's layers whatever the model_type, so other keys have no effect on them.
_LAYER_KEYS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "hidden_act"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "attention_bias", "rms_norm_eps"),
    *("max_position_embeddings", "rope_theta", "rope_scaling", "rope_parameters"),
    *("layer_types", "sliding_window", "use_sliding_window", "max_window_layers"),
)
# Forks announce their changes in dflash_config, so any other key there is refused.
_KNOWN_KEYS = (
    *("block_size", "mask_token_id", "target_layer_ids", "num_target_layers", "sample_from_anchor"),
    *("markov_rank", "markov_head_type"),
    *("enable_confidence_head", "confidence_head_with_markov", "confidence_head_alpha"),
    *("input_embedding_scale", "output_multiplier", "final_logit_softcapping"),
)
_DFLASH_2_DEFAULTS = {
    "conv_kernel_size": 2,
    "conv_group_size": 16,
    "selector_rank": 256,
    "selector_top_k": 16,
    "sliding_window_non_causal": True,
}
# Options of which only some values are implemented.
_SUPPORTED_VALUES = {
    "partial_rotary_factor": (1,),
    "quantization_config": ({},),
    "projector_type": ("dspark",),
    "attention_mode": ("gqa", "mha"),
}


class _Format(Enum):
    """A checkpoint format, identified by the architecture or speculator type in its config."""

    Z_LAB = ("DFlashDraftModel", "DFlash2DraftModel")
    SPECFORGE = ("DSparkDraftModel", "Lfm2DSparkDraftModel")
    DEEPSPEC = ("Qwen3DSparkModel", _GEMMA)
    SPECULATORS = ("dflash", "dspark", "dflash2")


@dataclass(frozen=True)
class BlockDrafterSpec(DraftHeadSpec):
    """The description of a block drafter: layers that see the target's hidden states as context.

    A draft block is the newest token (the anchor) followed by mask tokens. One pass drafts it all.
    """

    block_size: int
    mask_token: int
    sample_from_anchor: bool  # each row predicts the next token; else a mask predicts its own
    target_layers: int | None  # the target's layer count, if the config states it
    markov_rank: int  # rank of the bias that a draft token gets from the previous one; 0 if none
    # The confidence predictor's input width: a hidden state, and optionally the previous token's
    # Markov vector. 0 if there is no predictor.
    confidence_inputs: int
    selector_rank: int  # of DFlash 2's score for a token after the previous one; 0 if none
    selector_candidates: int  # the best tokens of a row, which alone get that score
    interleaved_rope: bool  # the files keep each RoPE pair in adjacent rows
    scales_as_target: bool  # a borrowed embedding is scaled as Gemma does it, if it is Gemma's
    borrowed: tuple[str, ...] = ()  # roles shared with the target: embedding, LM head

    @property
    def depth(self) -> int:
        """The number of draft tokens that one draft block yields."""
        return self.block_size - (not self.sample_from_anchor)

    @property
    def max_window(self) -> int:
        """The widest sliding window of any layer, or 0 if a layer has full attention."""
        windows = [mixer.window for mixer in self.attentions]
        return max(windows) if all(windows) else 0


def is_block_drafter(config: Mapping[str, Any]) -> bool:
    names = f"{config.get('architectures')} {config.get('speculators_model_type')}".lower()
    return "dflash" in names or "dspark" in names or "dflash_config" in config


def read_block_drafter_spec(config: Mapping[str, Any]) -> BlockDrafterSpec:
    """Raises Unsupported for a feature that cannot be run, and InputError for a bad value."""
    name, format = _format(config)
    inner = _json_object(config, "transformer_layer_config") or config
    settings = _settings(config, inner, name, format)
    base = _gemma_layers(config) if name == _GEMMA else read_spec(_qwen_layers(inner))
    size = settings.size("block_size", highest=_MAX_BLOCK_SIZE)
    sample_from_anchor = format is _Format.DEEPSPEC or settings.flag("sample_from_anchor")
    if size < 2 and not sample_from_anchor:
        raise refuse("block_size", "2 or more", size)
    sliding = ConfigReader(dict(inner)).listed_sliding()
    if any(sliding or ()) and not any(mixer.window for mixer in base.attentions):
        raise refuse("sliding_window", "a whole number, as some layers slide", None)
    layers = tuple(
        replace(layer, mixer=_attention(mixer, format, settings, size))
        for layer, mixer in zip(base.layers, base.attentions, strict=True)
    )
    selector_rank = candidates = 0
    if name in _DFLASH_2:
        layers = tuple(_with_convolutions(layer, settings) for layer in layers)
        selector_rank = settings.size("selector_rank")
        candidates = settings.size("selector_top_k", highest=base.vocabulary)
    rank = check_integer("markov_rank", settings.get("markov_rank", 0), 0, MAX_DIMENSION)
    if rank and (kind := settings.get("markov_head_type", "vanilla")) != "vanilla":
        raise Unsupported(f"the markov_head_type {kind!r:.40}")
    confidence_inputs = base.hidden + rank * settings.flag("confidence_head_with_markov")
    scales = Scales(
        embedding=settings.number("input_embedding_scale", base.scales.embedding, 1e-6, 1e6),
        logits=settings.number("output_multiplier", 1, 1e-6, 1e6),
        logit_cap=settings.number("final_logit_softcapping", 0, 0, 1e6),
    )
    base = replace(base, layers=layers, scales=scales)
    return BlockDrafterSpec(
        **{field.name: getattr(base, field.name) for field in fields(ModelSpec)},
        outputs=settings.size("draft_vocab_size", base.vocabulary),
        taps=_taps(settings, format),
        target_hidden=settings.size("target_hidden_size", base.hidden),
        tap_norms=(),
        norm_output=True,
        block_size=size,
        mask_token=check_integer(
            "mask_token_id", settings.get("mask_token_id"), 0, base.vocabulary - 1
        ),
        sample_from_anchor=sample_from_anchor,
        target_layers=settings.get("num_target_layers") and settings.size("num_target_layers"),
        markov_rank=rank,
        confidence_inputs=confidence_inputs * settings.flag("enable_confidence_head"),
        selector_rank=selector_rank,
        selector_candidates=candidates,
        interleaved_rope=not settings.flag("rope_is_neox_style"),
        # speculators trains on the embedding's rows as they are stored.
        scales_as_target=format is not _Format.SPECULATORS
        and settings.get("input_embedding_scale") is None,
    )


def _format(config: Mapping[str, Any]) -> tuple[str, _Format]:
    name, kind = config.get("speculators_model_type"), "speculator"
    if name is None:
        name, kind = config.get("architectures"), "architecture"
        name = name[0] if isinstance(name, list) and name else name
    for format in _Format:
        if name in format.value:
            return str(name), format
    raise Unsupported(f"the {kind} {name!r:.60}")


def _json_object(config: Mapping[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(value := config.get(key) or {}, dict):
        raise refuse(key, "an object", value)
    return value


def _settings(
    config: Mapping[str, Any], inner: Mapping[str, Any], name: str, format: _Format
) -> ConfigReader:
    """The drafter's settings: `dflash_config`, then the config, then its kind's defaults."""
    nested = _json_object(config, "dflash_config")
    own = _DFLASH_2_DEFAULTS if name in _DFLASH_2 else {}
    defaults: dict[str, Any] = {"rope_is_neox_style": True, **own}
    if name == "dspark" or format is _Format.SPECFORGE:
        defaults |= {"sample_from_anchor": True, "confidence_head_with_markov": True}
    if name == "dspark":
        defaults |= {"enable_confidence_head": True, "markov_rank": 256}
    elif (nested or config).get("confidence_head_alpha"):
        defaults["enable_confidence_head"] = True
    for key, value in nested.items():
        if value and key not in (*_KNOWN_KEYS, *_SUPPORTED_VALUES, *own):
            raise Unsupported(f"dflash_config's {key!r:.40}")
    for part in (config, inner, nested, _rope_parameters(inner)):
        for key, supported in _SUPPORTED_VALUES.items():
            if part.get(key) not in (None, *supported):
                raise Unsupported(f"the {key} {part[key]!r:.40}")
    given = [*config.items(), *nested.items()]
    return ConfigReader(defaults | {key: value for key, value in given if value is not None})


def _rope_parameters(inner: Mapping[str, Any]) -> dict[str, Any]:
    """The RoPE settings of all layers. If given by layer type, speculators uses the sliding one."""
    given = _json_object(inner, "rope_parameters")
    return _json_object(given, "sliding_attention") or given


def _gemma_layers(config: Mapping[str, Any]) -> ModelSpec:
    """Gemma 4's dense layers, each with KV of its own."""
    spec = read_spec({**config, "model_type": "gemma4_text", "num_kv_shared_layers": 0})
    if spec.experts or spec.layers[0].embedding:
        raise Unsupported("enable_moe_block" if spec.experts else "hidden_size_per_layer_input")
    return spec


def _with_convolutions(layer: Layer, settings: ConfigReader) -> Layer:
    mixer, mlp = layer.mixer, layer.feed_forward
    assert isinstance(mixer, Attention)
    assert isinstance(mlp, GatedMlp)
    if mlp.hidden % (group := settings.size("conv_group_size")):
        raise refuse("conv_group_size", "a divisor of hidden_size", group)
    taps = settings.size("conv_kernel_size", highest=MAX_CONV_TAPS)
    both = DynamicConvolution(hidden=mlp.hidden, taps=taps, groups=mlp.hidden // group)
    return replace(
        layer, mixer=replace(mixer, convolution=both), feed_forward=replace(mlp, convolution=both)
    )


def _qwen_layers(inner: Mapping[str, Any]) -> dict[str, Any]:
    config = {key: inner[key] for key in _LAYER_KEYS if key in inner}
    if inner.get("model_type", "qwen3") != "qwen3":  # only Qwen3 has a fixed default head_dim
        config.setdefault("head_dim", None)
    return config | {"model_type": "qwen3", "rope_parameters": _rope_parameters(inner)}


def _attention(mixer: Attention, format: _Format, settings: ConfigReader, size: int) -> Attention:
    if format is _Format.SPECULATORS:
        # Every row sees `window` tokens of context, not counting the anchor.
        return replace(
            mixer,
            window=mixer.window and mixer.window + 1,
            shared_window=True,
            bidirectional=not mixer.window or settings.flag("sliding_window_non_causal"),
        )
    if mixer.window and format is _Format.DEEPSPEC:
        raise Unsupported("sliding_attention in DeepSpec's format")
    if 0 < mixer.window < size:
        raise Unsupported("a sliding_window that is shorter than the block")
    stated = settings.get("is_causal") is not None
    return replace(
        mixer, bidirectional=not (settings.flag("is_causal") if stated else mixer.window)
    )


def _taps(settings: ConfigReader, format: _Format) -> tuple[int, ...]:
    """The layers whose inputs are read. z-lab and DeepSpec number by output, so theirs get +1."""
    key, shift = "target_layer_ids", 1
    if format is _Format.SPECULATORS:
        key, shift = "aux_hidden_state_layer_ids", 0
    if not isinstance(taps := settings.get(key), list) or not 0 < len(taps) <= _MAX_TAPS:
        raise refuse(key, f"a list of 1 to {_MAX_TAPS} layers", taps)
    return tuple(check_integer(f"a layer in {key}", tap, -shift) + shift for tap in taps)

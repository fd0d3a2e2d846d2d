"""Builds and loads a transformers model, from safetensors only and never with its own code."""

import contextlib
import copy
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from forerun.errors import ModelError, ResourceError
from forerun.models.spec import text_config
from forerun.models.unrunnable import cannot_roll_back, not_causal
from forerun.weights.safetensors.folder import Folder
from forerun.weights.safetensors.safetensors_files import open_tensors

_ORDINARY_LAYERS = ("full_attention", "sliding_attention", "attention")
# Through these keys a config could name code to fetch, or weights that are pickled.
_UNTRUSTED_KEYS = (
    "auto_map",
    "transformers_weights",
    "attn_implementation",
    "experts_implementation",
)
_TEXT_NAMES = {r"^language_model\.": "", r"^model\.language_model\.": "model."}
_MAX_LAYERS = 1024  # a config with more is refused before its modules are built
_DEFAULT_CONTEXT = 2048  # tokens, for a config that gives no length


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Silences transformers' logs and progress bars, and Python's warnings."""
    logs: Any = transformers.utils.logging
    level, bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity(logs.CRITICAL)
    logs.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logs.set_verbosity(level)
        if bars:
            logs.enable_progress_bar()


@contextlib.contextmanager
def refusing(name: str) -> Iterator[None]:
    """Runs `quietly`, and turns any failure into a `ModelError` or `ResourceError` about `name`."""
    try:
        with quietly():
            yield
    except torch.OutOfMemoryError:
        raise ResourceError(f"{name} does not fit on the device; free some memory") from None
    except ModelError:
        raise
    except Exception as error:  # transformers raises errors of every type
        reason = " ".join(str(error).split())[:300]
        raise ModelError(f"transformers cannot load {name} ({reason}); check its files") from None


def _trusted(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _trusted(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key.lstrip("_").removesuffix("_internal") not in _UNTRUSTED_KEYS
    }


class ModelOutline:
    """A transformers model's config and sizes, found without loading its weights."""

    def __init__(self, name: str, given: dict[str, Any]) -> None:
        self.name, architecture = name, str(given.get("model_type"))
        with refusing(name):
            if architecture not in transformers.CONFIG_MAPPING:
                raise ModelError(
                    f"{name}: transformers {transformers.__version__} does not know the "
                    f"architecture {architecture!r:.60}, and a model's own code is never run; "
                    "upgrade transformers, or use another model"
                )
            causal, kind = (
                transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
                transformers.CONFIG_MAPPING[architecture],
            )
            # Some models, such as Mistral 3, exist in transformers only with their vision parts.
            self.is_unwrapped = kind not in causal and text_config(given) is not given
            if self.is_unwrapped:
                given = {"dtype": given.get("dtype", given.get("torch_dtype"))} | text_config(given)
                kind = transformers.CONFIG_MAPPING[given["model_type"]]
            if kind not in causal or given.get("is_encoder_decoder"):
                raise not_causal(name, architecture)
            self.config: Any = kind.from_dict(_trusted(given))
            text = self.config.get_text_config()
            heads = getattr(text, "num_attention_heads", None)
            if not heads or set(getattr(text, "layer_types", None) or ()) - {*_ORDINARY_LAYERS}:
                raise cannot_roll_back(name, architecture)
            if not 0 < text.num_hidden_layers <= _MAX_LAYERS:
                raise ValueError(f"it has {text.num_hidden_layers} layers")
            with torch.device("meta"):
                factory: Any = transformers.AutoModelForCausalLM
                empty = factory.from_config(copy.deepcopy(self.config), attn_implementation="eager")
            if any(isinstance(module, torch.nn.Conv1d) for module in empty.get_decoder().modules()):
                raise cannot_roll_back(name, architecture)
            self.parameters = sum(int(weights.numel()) for weights in empty.parameters())
            self.vocabulary = int(empty.get_output_embeddings().weight.shape[0])
            self.layers, self.hidden = int(text.num_hidden_layers), int(text.hidden_size)
            self.stored_dtype = getattr(self.config, "dtype", None)
            lengths = (
                getattr(text, key, None) for key in ("max_position_embeddings", "max_seq_len")
            )
            self.context = int(next(filter(None, lengths), _DEFAULT_CONTEXT))
            self.kv_values = sum(map(_kv_values, _each_layer(text)))
            rope = getattr(text, "rope_parameters", None) or {}
            is_long = rope.get("long_factor") != rope.get("short_factor")
            original = rope["original_max_position_embeddings"] if is_long else self.context
            self.usual_context = min(int(original), self.context)


def _each_layer(config: Any) -> list[Any]:
    """A config for each layer. Gemma 4's varies by layer, and refuses to give one size for all."""
    varies = getattr(config, "is_heterogeneous", False)
    return list(config.per_layer_config) if varies else [config] * config.num_hidden_layers


def _kv_values(layer: Any) -> int:
    heads = layer.num_attention_heads
    width = getattr(layer, "qk_head_dim", None) or getattr(layer, "head_dim", None)
    kv_heads = getattr(layer, "num_key_value_heads", None) or heads
    return int(2 * kv_heads * (width or layer.hidden_size // heads))


def load(
    outline: ModelOutline,
    folder: Folder,
    dtype: torch.dtype,
    devices: list[torch.device],
    context: int,
) -> Any:
    for path in folder.weight_files():
        with open_tensors(path):
            pass
    config = copy.deepcopy(outline.config)
    _fix_long_rope(config.get_text_config(), context)
    device_map: Any = {"": devices[0]} if len(devices) == 1 else "auto"
    with refusing(outline.name):
        factory: Any = transformers.AutoModelForCausalLM
        network, report = factory.from_pretrained(
            folder.folder,
            config=config,
            dtype=dtype,
            device_map=None if devices[0].type == "cpu" else device_map,
            attn_implementation="eager",
            use_safetensors=True,
            trust_remote_code=False,
            generation_config=transformers.GenerationConfig(),
            key_mapping=_TEXT_NAMES if outline.is_unwrapped else None,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # they are refused below, by name
        )
    for kind, problem in (
        ("missing_keys", "is missing"),
        ("mismatched_keys", "has the wrong shape"),
    ):
        for entry in sorted(report[kind]):
            raise ModelError(
                f"{outline.name}: the tensor {entry if isinstance(entry, str) else entry[0]} "
                f"{problem}; use a complete checkpoint with its own config"
            )
    return network.eval().requires_grad_(False)


def _fix_long_rope(config: Any, context: int) -> None:
    """Pins LongRoPE's factors. transformers switches them by pass length, spoiling cached KV."""
    rope = getattr(config, "rope_parameters", None) or {}
    if "long_factor" in rope and context > rope["original_max_position_embeddings"]:
        rope["short_factor"] = rope["long_factor"]

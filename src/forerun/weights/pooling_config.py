"""Reads an embedding model's pooling from its sentence-transformers files or its GGUF header."""

from typing import Any

from forerun.errors import InputError, ModelError
from forerun.models.pooling import MODES, Pooling
from forerun.utils.checks import check_integer, check_text
from forerun.utils.files import parse_json
from forerun.weights.checkpoint import MODULES, TOKENIZER_CONFIG, Checkpoint
from forerun.weights.gguf.gguf_checkpoint import GgufCheckpoint

_GGUF_MODES = {1: "mean", 2: "cls", 3: "lasttoken"}
# Most published models have a switch for each mode, in place of `pooling_mode`.
_SWITCHES = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}


def read_pooling(checkpoint: Checkpoint) -> Pooling | None:
    """None for a model that is not made for embeddings."""
    try:
        if isinstance(checkpoint, GgufCheckpoint):
            return _from_header(checkpoint.metadata)
        return _from_modules(checkpoint)
    except InputError as error:
        raise ModelError(f"{checkpoint.name}: {error}; use another embedding model") from None


def _from_header(metadata: dict[str, Any]) -> Pooling | None:
    if not (kind := metadata.get(f"{metadata.get('general.architecture')}.pooling_type")):
        return None
    if not isinstance(kind, int) or kind not in _GGUF_MODES:
        raise InputError(f"the pooling_type {kind!r:.20} is not supported, as no reranker is")
    adds_end = metadata.get("tokenizer.ggml.add_eos_token") is True
    return Pooling(modes=(_GGUF_MODES[kind],), adds_end_token=adds_end)


def _from_modules(checkpoint: Checkpoint) -> Pooling | None:
    listed = parse_json(checkpoint.text(MODULES) or "[]", MODULES)
    if not isinstance(listed, list) or not all(isinstance(module, dict) for module in listed):
        raise checkpoint.damaged(MODULES, "it holds no list of modules")
    folders = {str(m.get("type")).rpartition(".")[2]: str(m.get("path")) for m in listed}
    if "Pooling" not in folders:
        return None
    if others := folders.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise InputError(f"its module {min(others)!r:.40} is not supported")
    if not folders["Pooling"].replace("_", "").isalnum():
        raise checkpoint.damaged(MODULES, "the pooling's path must be a folder beside it")
    pooling = checkpoint.json(f"{folders['Pooling']}/config.json", required=True)
    inputs = checkpoint.json("sentence_bert_config.json")
    prompt = _default_prompt(checkpoint.json("config_sentence_transformers.json"))
    if prompt and pooling.get("include_prompt") is False:
        raise InputError("leaving its prompt out of the pooling is not supported")
    limit = inputs.get("max_seq_length") or checkpoint.json(TOKENIZER_CONFIG).get(
        "model_max_length"
    )
    modalities = inputs.get("modality_config")
    return Pooling(
        modes=_modes(pooling),
        normalises="Normalize" in folders,
        max_tokens=check_integer("max_seq_length", limit, 1) if isinstance(limit, int) else None,
        prompt=prompt,
        lowercases=inputs.get("do_lower_case") is True,
        as_message=isinstance(modalities, dict) and "message" in modalities,
    )


def _modes(config: dict[str, Any]) -> tuple[str, ...]:
    switched = [mode for mode, key in _SWITCHES.items() if config.get(f"pooling_mode_{key}")]
    given = config.get("pooling_mode") or switched or "mean"
    modes = tuple(map(str, given if isinstance(given, list) else [given]))
    if unknown := set(modes) - MODES.keys():
        raise InputError(f"the pooling mode {min(unknown)!r:.40} is not supported")
    return modes


def _default_prompt(config: dict[str, Any]) -> str:
    prompts, name = config.get("prompts"), str(config.get("default_prompt_name"))
    return check_text("its prompt", prompts.get(name) or "") if isinstance(prompts, dict) else ""

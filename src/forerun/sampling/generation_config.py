"""What a model's generation_config.json, or its GGUF header, says about sampling."""

from collections.abc import Mapping
from typing import Any

from forerun.sampling.params import SamplingParams
from forerun.utils.checks import check_integer, refuse

_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
# Keys that transformers or llama.cpp apply and Forerun does not. These have no effect at 1.
_NEUTRAL_AT_ONE = (
    *("num_beams", "num_beam_groups", "typical_p", "guidance_scale"),
    *("encoder_repetition_penalty", "penalty_repeat"),
)
# These have no effect when empty or 0.
_NEUTRAL_AT_ZERO = (
    *("max_new_tokens", "min_new_tokens", "min_length", "stop_strings", "no_repeat_ngram_size"),
    *("begin_suppress_tokens", "bad_words_ids", "force_words_ids", "sequence_bias"),
    *("forced_bos_token_id", "forced_eos_token_id", "forced_decoder_ids"),
    *("epsilon_cutoff", "eta_cutoff", "top_h", "penalty_alpha", "dola_layers"),
    *("presence_penalty", "frequency_penalty", "exponential_decay_length_penalty"),
    *("watermarking_config", "xtc_probability", "mirostat"),
)


def model_defaults(config: Mapping[str, Any]) -> SamplingParams:
    names = ["repetition_penalty"]
    defaults: dict[str, Any] = {}
    if config.get("do_sample"):
        names += _SAMPLING
        defaults["temperature"] = 1.0
    given = {name: config[name] for name in names if name in config}
    return SamplingParams(**defaults | {k: v for k, v in given.items() if v is not None})


def suppressed_tokens(config: Mapping[str, Any]) -> frozenset[int]:
    if not isinstance(listed := config.get("suppress_tokens") or [], list):
        raise refuse("suppress_tokens", "a list of token ids", listed)
    return frozenset(check_integer("a token id in suppress_tokens", id, 0) for id in listed)


def unapplied_keys(config: Mapping[str, Any]) -> list[str]:
    """The config's keys that would change answers in other engines, but are ignored here."""
    named = [name for name in _NEUTRAL_AT_ONE if config.get(name) not in (None, 1)]
    return named + [name for name in _NEUTRAL_AT_ZERO if config.get(name)]

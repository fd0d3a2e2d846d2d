"""The drafters that a family ships with its models: Qwen's MTP layer, and Gemma 4's assistant.

Both read a token's embedding together with the target's final hidden state for the previous token.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from forerun.errors import Unsupported
from forerun.models.eagle3 import DraftHeadSpec
from forerun.models.families.gemma4 import Gemma4
from forerun.models.layers import Layer
from forerun.models.spec import ModelSpec, build_spec, family_and_reader
from forerun.utils.checks import check_integer, refuse

_ASSISTANTS = {"gemma4_assistant": "gemma4_text", "gemma4_unified_assistant": "gemma4_unified_text"}


@dataclass(frozen=True)
class MtpSpec(DraftHeadSpec):
    """A multi-token prediction layer, with its own KV and the target's embedding and LM head."""


@dataclass(frozen=True)
class AssistantSpec(DraftHeadSpec):
    """Gemma 4's assistant: a few layers that read the target's KV and keep none themselves."""


def _draft_head_fields(target: ModelSpec) -> dict[str, Any]:
    return {
        "outputs": target.vocabulary,
        "taps": (len(target.layers),),
        "target_hidden": target.hidden,
        "tap_norms": (),
        "norm_output": True,
    }


def mtp_spec(target: ModelSpec) -> MtpSpec | None:
    if not target.own_drafter:
        return None
    return MtpSpec(
        **vars(replace(target, layers=(target.own_drafter,))), **_draft_head_fields(target)
    )


def is_assistant(config: Mapping[str, Any]) -> bool:
    return str(config.get("model_type")) in _ASSISTANTS


def read_assistant_spec(config: Mapping[str, Any], target: ModelSpec) -> AssistantSpec:
    """Raises Unsupported if the assistant does not fit the target, InputError for a bad value."""
    if not isinstance(text := config.get("text_config"), dict):
        raise refuse("text_config", "an object", text)
    family, reader = family_and_reader(text | {"model_type": _ASSISTANTS[config["model_type"]]})
    assert isinstance(family, Gemma4)
    if not isinstance(target.family, Gemma4):
        raise Unsupported(f"it reads the KV of Gemma 4, not of {target.family.name}")
    width = check_integer("backbone_hidden_size", config.get("backbone_hidden_size", 1536), 1)
    if width != target.hidden:
        raise Unsupported(f"it reads states of {width} values, not {target.hidden}")
    if reader.size("vocab_size") != target.vocabulary:
        raise Unsupported(f"it knows {reader.size('vocab_size')} tokens, not {target.vocabulary}")
    layers = []
    kinds = zip(family.layer_configs(reader), family.sliding(reader), strict=True)
    for number, (layer_config, slides) in enumerate(kinds):
        mixer = family.with_shared_kv(family.attention(layer_config, slides), target.layers)
        if not mixer:
            raise Unsupported(f"its layer {number} reads KV of a shape that the target lacks")
        if mixer.window == 1:
            raise Unsupported("a window of one token leaves it nothing to read")
        feed_forward = family.feed_forward(layer_config, number)
        layers.append(Layer(mixer, feed_forward, family.biased(layer_config), scaled=True))
    base = replace(
        build_spec(family, reader, tuple(layers)),
        context=target.context,
        scales=target.scales._replace(logit_cap=0),
        tied_embedding=config.get("tie_word_embeddings") is not False,
    )
    return AssistantSpec(**vars(base), **_draft_head_fields(target))

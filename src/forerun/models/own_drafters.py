"""The drafters that a family ships with its models: Qwen's extra layer, and Gemma 4's assistant.

Each reads a token's embedding beside the target's last state before that token.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from forerun.errors import Unsupported
from forerun.models.eagle3 import HeadSpec
from forerun.models.families.gemma4 import Gemma4
from forerun.models.layers import Layer
from forerun.models.spec import ModelSpec, family_reader, spec_with
from forerun.utils.checks import check_integer, refuse

_ASSISTANTS = {"gemma4_assistant": "gemma4_text", "gemma4_unified_assistant": "gemma4_unified_text"}


@dataclass(frozen=True)
class MtpSpec(HeadSpec):
    """A layer for multi-token prediction. It has its own KV, and the target's two tables."""


@dataclass(frozen=True)
class AssistantSpec(HeadSpec):
    """A few layers with no KV of their own, which read the target's."""


def _for_target(target: ModelSpec) -> dict[str, Any]:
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
    return MtpSpec(**vars(replace(target, layers=(target.own_drafter,))), **_for_target(target))


def is_assistant(config: Mapping[str, Any]) -> bool:
    return str(config.get("model_type")) in _ASSISTANTS


def read_assistant_spec(config: Mapping[str, Any], target: ModelSpec) -> AssistantSpec:
    """Raises Unsupported if it does not fit the target, and InputError for what makes no sense."""
    if not isinstance(text := config.get("text_config"), dict):
        raise refuse("text_config", "an object", text)
    family, reader = family_reader(text | {"model_type": _ASSISTANTS[config["model_type"]]})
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
    for number, (its, slides) in enumerate(kinds):
        if not (mixer := family.reading(family.attention(its, slides), target.layers)):
            raise Unsupported(f"its layer {number} reads KV of a shape that the target lacks")
        if mixer.window == 1:
            raise Unsupported("a window of one token leaves it nothing to read")
        feed_forward = family.feed_forward(its, number)
        layers.append(Layer(mixer, feed_forward, family.biased(its), scaled=True))
    own = replace(
        spec_with(family, reader, tuple(layers)),
        context=target.context,
        scales=target.scales._replace(logit_cap=0),
        tied_embedding=config.get("tie_word_embeddings") is not False,
    )
    return AssistantSpec(**vars(own), **_for_target(target))

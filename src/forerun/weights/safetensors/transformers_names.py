"""The names that transformers, and the makers of drafters, give each role in safetensors."""

from collections.abc import Mapping

from forerun.models.eagle3 import HeadSpec
from forerun.models.families.qwen4 import GATE_PARTS
from forerun.models.layers import DeltaNet
from forerun.models.own_drafters import AssistantSpec, MtpSpec
from forerun.models.spec import ModelSpec
from forerun.models.streams import FINAL_GATE
from forerun.weights.places import Names, Source

SPECULATORS_PREFIX, SPECFORGE_PREFIX = "layers.0", "midlayer"
FOUR_BIT = "_blocks"  # the ending of a name in MXFP4

_LLAMA = {
    **{role: f"self_attn.{role[0]}_proj" for role in ("query", "key", "value", "output")},
    **{role: f"mlp.{role}_proj" for role in ("gate", "up", "down")},
    "state_norm": "hidden_norm",
}


def model_tensor_names(spec: ModelSpec) -> Names:
    if isinstance(spec, MtpSpec):
        whole = {
            "final_norm": "mtp.norm",
            "intake": "mtp.fc",
            "intake_embedding_norm": "mtp.pre_fc_norm_embedding",
            "intake_state_norm": "mtp.pre_fc_norm_hidden",
        }
        return _names(spec, whole, "mtp.layers.{layer}")
    whole = {
        "embedding": "model.embed_tokens",
        "final_norm": spec.family.final_norm,
        "head": "lm_head",
        "layer_table": "model.embed_tokens_per_layer",
        "layer_table_projection": "model.per_layer_model_projection",
        "layer_table_norm": "model.per_layer_projection_norm",
        **{f"{FINAL_GATE}_{k}": f"model.hyper_connection_mixer.{v}" for k, v in GATE_PARTS.items()},
    }
    if isinstance(spec, AssistantSpec):
        whole |= {"intake": "pre_projection", "next_state": "post_projection"}
        whole["head"] = whole["embedding" if spec.tied_embedding else "head"]
    return _names(spec, whole, "model.layers.{layer}")


def head_tensor_names(spec: HeadSpec, prefix: str) -> Names:
    whole = {"embedding": "embed_tokens", "final_norm": "norm", "head": "lm_head", "fuse": "fc"}
    return _names(spec, whole | {role: role for role in spec.tap_norms}, prefix)


def block_tensor_names(spec: ModelSpec) -> Names:
    whole = {
        "embedding": "embed_tokens",
        "final_norm": "norm",
        "head": "lm_head",
        "fuse": "fc",
        "context_norm": "hidden_norm",
        "markov_in": "markov_head.markov_w1",
        "markov_out": "markov_head.markov_w2",
        "confidence": "confidence_head.proj",
    }
    return _names(spec, whole, "layers.{layer}")


def _names(spec: ModelSpec, whole: Mapping[str, str], prefix: str) -> Names:
    names: dict[str, tuple[Source, ...]] = {role: (Source(name),) for role, name in whole.items()}
    for role, modules in {**_LLAMA, **spec.family.norms, **spec.family.modules}.items():
        each = (modules,) if isinstance(modules, str) else modules
        names[role] = tuple(_source(spec, f"{prefix}.{module}") for module in each)
    return names


def _source(spec: ModelSpec, name: str) -> Source:
    if name.endswith(("in_proj_qkvz", "in_proj_ba")):
        return Source(name, turns=key_heads(spec))
    if spec.family.name != "gpt_oss" or not spec.experts or ".experts." not in name:
        return Source(name)
    turns = spec.experts.intermediate if name.endswith("gate_up_proj") else 1
    return Source(name + FOUR_BIT, turns) if spec.experts.four_bit else Source(name, turns, True)


def key_heads(spec: ModelSpec) -> int:
    """Qwen3-Next's fused tensors have each key head's rows together."""
    mixers = (layer.mixer for layer in spec.layers)
    return next((mixer.key_heads for mixer in mixers if isinstance(mixer, DeltaNet)), 1)

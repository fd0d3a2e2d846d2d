"""The names that transformers, and the makers of drafters, give each role in safetensors."""

from collections.abc import Mapping

from forerun.models.eagle3 import DraftHeadSpec
from forerun.models.families.qwen4 import GATE_PARTS
from forerun.models.layers import DeltaNet
from forerun.models.own_drafters import AssistantSpec, MtpSpec
from forerun.models.spec import ModelSpec
from forerun.models.streams import FINAL_GATE
from forerun.weights.locator import Names, Source

SPECULATORS_PREFIX, SPECFORGE_PREFIX = "layers.0", "midlayer"
MXFP4_SUFFIX = "_blocks"

_LLAMA = {
    **{role: f"self_attn.{role[0]}_proj" for role in ("query", "key", "value", "output")},
    **{role: f"mlp.{role}_proj" for role in ("gate", "up", "down")},
    "state_norm": "hidden_norm",
    **{role: f"{role}.kernel_projection" for role in ("attention_conv", "mlp_conv")},
    **{f"{role}_base": f"{role}.base_kernel" for role in ("attention_conv", "mlp_conv")},
}


def model_tensor_names(spec: ModelSpec) -> Names:
    if isinstance(spec, MtpSpec):
        top_level = {
            "final_norm": "mtp.norm",
            "intake": "mtp.fc",
            "intake_embedding_norm": "mtp.pre_fc_norm_embedding",
            "intake_state_norm": "mtp.pre_fc_norm_hidden",
        }
        return _names(spec, top_level, "mtp.layers.{layer}")
    top_level = {
        "embedding": "model.embed_tokens",
        "final_norm": spec.family.final_norm,
        "head": "lm_head",
        "layer_table": "model.embed_tokens_per_layer",
        "layer_table_projection": "model.per_layer_model_projection",
        "layer_table_norm": "model.per_layer_projection_norm",
        **{f"{FINAL_GATE}_{k}": f"model.hyper_connection_mixer.{v}" for k, v in GATE_PARTS.items()},
    }
    if isinstance(spec, AssistantSpec):
        top_level |= {"intake": "pre_projection", "next_state": "post_projection"}
        top_level["head"] = top_level["embedding" if spec.tied_embedding else "head"]
    return _names(spec, top_level, "model.layers.{layer}")


def head_tensor_names(spec: DraftHeadSpec, prefix: str) -> Names:
    top_level = {"embedding": "embed_tokens", "final_norm": "norm", "head": "lm_head", "fuse": "fc"}
    return _names(spec, top_level | {role: role for role in spec.tap_norms}, prefix)


def block_tensor_names(spec: ModelSpec) -> Names:
    top_level = {
        "embedding": "embed_tokens",
        "final_norm": "norm",
        "head": "lm_head",
        "fuse": "fc",
        "context_norm": "hidden_norm",
        "markov_in": "markov_head.markov_w1",
        "markov_out": "markov_head.markov_w2",
        "confidence": "confidence_head.proj",
        "selector_hidden": "candidate_selector.hidden_projection",
        "selector_previous": "candidate_selector.predecessor_codebook",
        "selector_next": "candidate_selector.successor_codebook",
    }
    return _names(spec, top_level, "layers.{layer}")


def _names(spec: ModelSpec, top_level: Mapping[str, str], prefix: str) -> Names:
    names: dict[str, tuple[Source, ...]] = {
        role: (Source(name),) for role, name in top_level.items()
    }
    for role, modules in {**_LLAMA, **spec.family.norms, **spec.family.modules}.items():
        alternatives = (modules,) if isinstance(modules, str) else modules
        names[role] = tuple(_source(spec, f"{prefix}.{module}") for module in alternatives)
    return names


def _source(spec: ModelSpec, name: str) -> Source:
    if name.endswith(("in_proj_qkvz", "in_proj_ba")):
        return Source(name, turns=key_heads(spec))
    if spec.family.name != "gpt_oss" or not spec.experts or ".experts." not in name:
        return Source(name)
    interleave = spec.experts.intermediate if name.endswith("gate_up_proj") else 1
    return (
        Source(name + MXFP4_SUFFIX, interleave)
        if spec.experts.four_bit
        else Source(name, interleave, True)
    )


def key_heads(spec: ModelSpec) -> int:
    """The number of DeltaNet key heads, by which Qwen3-Next's fused tensors group their rows."""
    mixers = (layer.mixer for layer in spec.layers)
    return next((mixer.key_heads for mixer in mixers if isinstance(mixer, DeltaNet)), 1)

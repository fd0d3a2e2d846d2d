"""The names that llama.cpp gives each role."""

from forerun.models.own_drafters import AssistantSpec, MtpSpec
from forerun.models.spec import ModelSpec
from forerun.models.streams import FINAL_GATE
from forerun.weights.locator import Names, Source
from forerun.weights.safetensors.transformers_names import key_heads

_TOP_LEVEL = {
    "embedding": "token_embd",
    "final_norm": "output_norm",
    "head": "output",
    "layer_table": "per_layer_token_embd",
    "layer_table_projection": "per_layer_model_proj",
    "layer_table_norm": "per_layer_proj_norm",
    **{f"{FINAL_GATE}_{part}": f"output_hc_{part}" for part in ("norm", "down", "up")},
    "ngram_table": "per_layer_token_embd",
    "fuse": "fc",
    "context_norm": "enc.output_norm",
    "markov_in": "markov_w1",
    "markov_out": "markov_w2",
    "confidence": "conf_proj",
    "selector_hidden": "selector_hidden",
    "selector_previous": "selector_predecessor",
    "selector_next": "selector_successor",
}
# Alternatives are separated by spaces.
_PER_LAYER = {
    "attention_norm": "attn_norm",
    "query": "attn_q attn_qkv",
    "key": "attn_k attn_qkv",
    "value": "attn_v attn_qkv",
    "output": "attn_output",
    "query_norm": "attn_q_norm",
    "key_norm": "attn_k_norm",
    "sinks": "attn_sinks",
    "attention_out_norm": "post_attention_norm",
    **dict.fromkeys(("delta_query", "delta_key", "delta_value"), "attn_qkv attn_qkv_gate"),
    "delta_gate": "attn_gate attn_qkv_gate",
    "delta_rate": "ssm_beta ssm_beta_alpha ssm_ba",
    "delta_decay": "ssm_alpha ssm_beta_alpha ssm_ba",
    "delta_output": "ssm_out",
    "delta_gain": "ssm_norm",
    "delta_taps": "ssm_conv1d",
    "decay_bias": "ssm_dt.bias",
    "decay_scale": "ssm_a",
    "conv_input": "shortconv.in_proj",
    "conv_output": "shortconv.out_proj",
    "conv_taps": "shortconv.conv",
    "conv_bias": "shortconv.conv.bias",
    "mlp_norm": "ffn_norm",
    "gate": "ffn_gate ffn_gate_shexp",
    "up": "ffn_up ffn_up_shexp",
    "down": "ffn_down ffn_down_shexp",
    "mlp_out_norm": "post_ffw_norm",
    "router": "ffn_gate_inp",
    "shared_gate": "ffn_gate_inp_shexp",
    "expert_gate": "ffn_gate_exps ffn_gate_up_exps ffn_gate.{expert}",
    "expert_up": "ffn_up_exps ffn_gate_up_exps ffn_up.{expert}",
    "expert_down": "ffn_down_exps ffn_down.{expert}",
    "choice_bias": "exp_probs_b.bias",
    "expert_scales": "ffn_down_exps.scale",
    "router_norm": "ffn_gate_inp.scale",
    "experts_norm": "pre_ffw_norm_2",
    "experts_out_norm": "post_ffw_norm_2",
    "shared_out_norm": "post_ffw_norm_1",
    "layer_gate": "inp_gate",
    "layer_projection": "proj",
    "layer_out_norm": "post_norm",
    "layer_scale": "layer_output_scale",
    **{
        f"{ours}_mix_{part}": f"hc_{theirs}_{part}" + f" hc_{theirs}_down_inject" * joined
        for ours, theirs in (("attention", "attn"), ("mlp", "ffn"))
        for part, joined in (("norm", False), ("down", True), ("up", False), ("inject", True))
    },
    **{f"index_{role}": f"indexer.{role[0]}_proj" for role in ("query", "key")},
    **{f"index_{role}_norm": f"indexer.{role[0]}_norm" for role in ("query", "key")},
    **{f"ngram_{part}": f"ple_{part}" for part in ("key", "value")},
    **{f"ngram_{part}_norm": f"ple_norm_{part}" for part in ("key", "query", "conv")},
    "ngram_taps": "ple_conv1d",
    "attention_conv": "attn_conv_proj",
    "attention_conv_base": "attn_conv_base",
    "mlp_conv": "ffn_conv_proj",
    "mlp_conv_base": "ffn_conv_base",
}
_MTP = {
    "final_norm": "shared_head_norm",
    "intake": "eh_proj",
    "intake_embedding_norm": "enorm",
    "intake_state_norm": "hnorm",
}


def gguf_names(spec: ModelSpec) -> Names:
    top_level, per_layer, prefix = dict(_TOP_LEVEL), dict(_PER_LAYER), "blk.{layer}"
    if isinstance(spec, MtpSpec):  # the MTP layer is stored after the last layer
        prefix = f"blk.{spec.taps[0]}"
        top_level = {role: f"{prefix}.nextn.{name}" for role, name in _MTP.items()}
    if isinstance(spec, AssistantSpec):
        top_level |= {"intake": "nextn.pre_projection", "next_state": "nextn.post_projection"}
        top_level["head"] = top_level["embedding" if spec.tied_embedding else "head"]
    if not spec.attention.output_norm:
        per_layer["mlp_norm"] += " post_attention_norm"
    if spec.family.name == "phi3":
        per_layer["gate"] += " ffn_up"
    if spec.family.name.startswith("lfm2"):
        top_level["final_norm"] = "token_embd_norm"
    interleave = {"ssm_ba": key_heads(spec)}
    return {role: (Source(name),) for role, name in top_level.items()} | {
        role: tuple(Source(f"{prefix}.{name}", interleave.get(name, 1)) for name in names.split())
        for role, names in per_layer.items()
    }

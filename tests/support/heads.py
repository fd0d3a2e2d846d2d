"""Random heads for the tiny checkpoints, in the layouts of speculators and SpecForge."""

import json

import numpy as np
import torch
from safetensors.torch import load_file, save_file

TAPS = "eagle_aux_hidden_state_layer_ids"
LAYER = {
    "model_type": "llama",
    "vocab_size": 258,
    "hidden_size": 64,
    "intermediate_size": 80,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-6,
    "rope_theta": 500.0,
}

SLIDING = {"layer_types": ["sliding_attention"], "sliding_window": 90}


def make_head(folder, outputs=200, taps=(0, 1, 1), layer=None, seed=0, **options):
    """As speculators lays it out."""
    layer = LAYER | (layer or {})
    hidden, wide, vocabulary = (
        layer[k] for k in ("hidden_size", "intermediate_size", "vocab_size")
    )
    shapes = {
        "fc": (hidden, len(taps) * hidden),
        "embed_tokens": (vocabulary, hidden),
        "lm_head": (outputs, hidden),
        "norm": (hidden,),
        "layers.0.self_attn.q_proj": (64, 2 * hidden),
        "layers.0.self_attn.k_proj": (32, 2 * hidden),
        "layers.0.self_attn.v_proj": (32, 2 * hidden),
        "layers.0.self_attn.o_proj": (hidden, 64),
        "layers.0.mlp.gate_proj": (wide, hidden),
        "layers.0.mlp.up_proj": (wide, hidden),
        "layers.0.mlp.down_proj": (hidden, wide),
    }
    for norm in ("input_layernorm", "hidden_norm", "post_attention_layernorm"):
        shapes[f"layers.0.{norm}"] = (hidden,)
    if layer["model_type"] == "qwen3":
        shapes |= {f"layers.0.self_attn.{side}_norm": (16,) for side in "qk"}
    if options.get("norm_before_fc"):
        shapes["input_norm"] = (len(taps) * hidden,)
    if options.get("fc_norm"):
        shapes |= {f"fc_norm.{tap}": (hidden,) for tap in range(len(taps))}
    shapes = {f"{name}.weight": shape for name, shape in shapes.items()}
    if layer.get("attention_bias"):
        shapes |= {k.replace("weight", "bias"): s[:1] for k, s in shapes.items() if "attn." in k}
    torch.manual_seed(seed)
    tensors = {
        name: (1 + 0.2 * torch.randn(shape) if "norm" in name else 0.12 * torch.randn(shape))
        for name, shape in shapes.items()
    }
    tensors = {name: tensor.bfloat16() for name, tensor in tensors.items()}
    if outputs < vocabulary:
        ids = torch.randperm(vocabulary)[:outputs].sort().values
        tensors["d2t"] = ids - torch.arange(outputs)
        tensors["t2d"] = torch.isin(torch.arange(vocabulary), ids)
    config = {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "draft_vocab_size": outputs,
        TAPS: list(taps),
        "transformer_layer_config": layer,
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy"}],
            "verifier": {"name_or_path": None, "architectures": []},
        },
    }
    return write_drafter(folder, config | options, tensors)


def as_specforge(head, folder, named_taps=True):
    """It has no embedding, and names each tap by the layer that it comes out of."""
    given = json.loads((head / "config.json").read_text())
    config = given["transformer_layer_config"] | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "draft_vocab_size": given["draft_vocab_size"],
    }
    if named_taps:
        config["eagle_config"] = {TAPS: [tap - 1 for tap in given[TAPS]]}
    tensors = load_file(head / "model.safetensors")
    del tensors["embed_tokens.weight"]
    return write_drafter(
        folder, config, {k.replace("layers.0", "midlayer"): v for k, v in tensors.items()}
    )


def edit_tensors(folder, edit):
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def write_drafter(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def watch(llm):
    """Lists the text, the path and the logits of each node that the head reads."""
    model, seen = llm.engine.speculator.proposers[-1].runner, []
    forward = model.forward

    def noting(wanted, segments):
        result = forward(wanted, segments)
        nodes = [(draft, node) for draft, some in wanted.items() for node in some]
        for (draft, node), logits in zip(nodes, result.logits, strict=True):
            seen.append(
                (list(draft.sequence.tokens), draft.path(node), np.float32(logits.tolist()))
            )
        return result

    model.forward = noting
    return seen

"""Tiny block drafters in each published format."""

import numpy as np
import torch
from safetensors.torch import load_file

from checkpoints import make_checkpoint
from heads import LAYER, write_drafter

BLOCK, MASK, RANK = 5, 255, 24
PERIOD = 24
TWO_LAYERS = LAYER | {"model_type": "qwen3", "num_hidden_layers": 2}
DSPARK = {
    "markov_rank": RANK,
    "markov_head_type": "vanilla",
    "enable_confidence_head": True,
    "confidence_head_with_markov": True,
}
DFLASH_2 = {"conv_kernel_size": 3, "conv_group_size": 8, "selector_rank": RANK, "selector_top_k": 9}
ARCHITECTURES = {
    "z-lab": "DFlashDraftModel",
    "z-lab 2": "DFlash2DraftModel",
    "specforge": "DSparkDraftModel",
    "liquid": "Lfm2DSparkDraftModel",
}


def sliding(*slides, window=12):
    kinds = ["sliding_attention" if one else "full_attention" for one in slides]
    return {"layer_types": kinds, "sliding_window": window, "use_sliding_window": True}


class BlockDrafter:
    """Random weights and settings in speculators' terms, which can be written in any format."""

    def __init__(self, format, layer=(), taps=(1, 3), outputs=None, **options):
        self.format, self.layer, self.taps = format, TWO_LAYERS | dict(layer), list(taps)
        self.options = {"block_size": BLOCK, "mask_token_id": MASK} | options
        vocabulary = self.layer["vocab_size"]
        self.outputs = outputs or vocabulary
        torch.manual_seed(0)
        self.tensors = {
            name: (1 + 0.2 * torch.randn(shape) if "norm" in name else 0.12 * torch.randn(shape))
            .bfloat16()
            .float()
            for name, shape in self._shapes().items()
        }
        if outputs:
            ids = torch.randperm(vocabulary)[:outputs].sort().values
            self.tensors["d2t"] = ids - torch.arange(outputs)
            self.tensors["t2d"] = torch.isin(torch.arange(vocabulary), ids)

    def write(self, folder, **changes):
        return write_drafter(folder, self._config() | changes, self.tensors)

    def speculators_settings(self):
        return self.options | {
            "draft_vocab_size": self.outputs,
            "aux_hidden_state_layer_ids": self.taps,
            "transformer_layer_config": self.layer,
        }

    def _config(self):
        ids = {"target_layer_ids": [tap - 1 for tap in self.taps]}
        if self.format == "liquid":  # as published, it does not say what its confidence head reads
            top = {k: v for k, v in self.options.items() if k != "confidence_head_with_markov"}
            own = {"dflash_config": ids | {"mask_token_id": top.pop("mask_token_id")}, **top}
        else:
            own = {"dflash_config": ids | self.options, "auto_map": {"AutoModel": "dflash.Model"}}
        if self.format in ARCHITECTURES:
            return self.layer | own | {"architectures": [ARCHITECTURES[self.format]]}
        if self.format == "deepspec":
            return self.layer | ids | self.options | {"architectures": ["Qwen3DSparkModel"]}
        return self.speculators_settings() | {"speculators_model_type": self.format}

    def _shapes(self):
        layer, options = self.layer, self.options
        hidden, wide, size = layer["hidden_size"], layer["intermediate_size"], layer["head_dim"]
        queries, keys = size * layer["num_attention_heads"], size * layer["num_key_value_heads"]
        attention = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden)}
        attention["o"] = hidden, queries
        mlp = {"gate": (wide, hidden), "up": (wide, hidden), "down": (hidden, wide)}
        each = {f"self_attn.{name}_proj.weight": shape for name, shape in attention.items()}
        if layer.get("attention_bias"):
            each |= {name.replace("weight", "bias"): shape[:1] for name, shape in each.items()}
        each |= {f"mlp.{name}_proj.weight": shape for name, shape in mlp.items()}
        each |= {f"self_attn.{side}_norm.weight": (size,) for side in "qk"}
        each |= {f"{norm}_layernorm.weight": (hidden,) for norm in ("input", "post_attention")}
        if taps := options.get("conv_kernel_size"):
            offsets = 2 * taps * hidden // options.get("conv_group_size", 16)
            for name in ("attention_conv", "mlp_conv"):
                each[f"{name}.base_kernel"] = 2, taps, hidden
                each[f"{name}.kernel_projection.weight"] = offsets, hidden
        numbers = range(layer["num_hidden_layers"])
        shapes = {f"layers.{n}.{name}": shape for n in numbers for name, shape in each.items()}
        shapes |= {"norm.weight": (hidden,), "hidden_norm.weight": (hidden,)}
        shapes["fc.weight"] = hidden, len(self.taps) * hidden
        if self.format == "deepspec":
            shapes["embed_tokens.weight"] = layer["vocab_size"], hidden
        if self.format == "deepspec" or self.outputs < layer["vocab_size"]:
            shapes["lm_head.weight"] = self.outputs, hidden
        if rank := options.get("markov_rank"):
            shapes["markov_head.markov_w1.weight"] = layer["vocab_size"], rank
            shapes["markov_head.markov_w2.weight"] = self.outputs, rank
        if width := options.get("selector_rank"):
            shapes["candidate_selector.hidden_projection.weight"] = width, hidden
            for name in ("predecessor", "successor"):
                shapes[f"candidate_selector.{name}_codebook"] = layer["vocab_size"], width
        if options.get("enable_confidence_head"):
            inputs = hidden + (rank if options["confidence_head_with_markov"] else 0)
            shapes |= {"confidence_head.proj.weight": (1, inputs), "confidence_head.proj.bias": 1}
        return shapes


def watch_blocks(llm):
    """Lists the text, the path, the logits and the confidence of each node that gets guesses."""
    proposer, seen, rows = llm.engine.speculator.proposers[-1], [], []
    successors, after = proposer._successors, proposer.runner.backend.logits_after

    def keeping(*arguments):
        result, confidences = after(*arguments)
        rows[:] = zip(result.logits, confidences, strict=True)
        return result, confidences

    def noting(*arguments):
        for row, one in enumerate(successors(*arguments)):
            seen.append((list(one.draft.sequence.tokens), one.draft.path(one.node), *rows[row]))
            yield one

    proposer._successors, proposer.runner.backend.logits_after = noting, keeping
    return seen


def make_cycling_target(folder):
    """After token t, it finds the ten tokens equally likely that are t + 1 modulo the period."""

    def edit(model):
        for name, weights in model.named_parameters():
            weights.fill_("norm" in name)
        tokens = torch.arange(10 * PERIOD)
        model.model.embed_tokens.weight[tokens, tokens % PERIOD] = 1
        model.lm_head.weight[tokens, (tokens - 1) % PERIOD] = 4

    return make_checkpoint(folder, edit=edit, max_position_embeddings=2048)


def cycle(length, first=0):
    return [(first + place) % PERIOD for place in range(length)]


def copying_drafter(format, target, late=0, layer=(), **options):
    """It guesses the cycling target by attending to one place, a period back. So it is right only
    while its context and its rows are where they should be. `late` moves that place.
    """
    one_head = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64}
    shape = {"num_hidden_layers": 1, "attention_bias": True, "max_position_embeddings": 2048}
    drafter = BlockDrafter(format, one_head | shape | dict(layer), taps=[1], **options)
    tensors, attention = drafter.tensors, "layers.0.self_attn"
    for name, weights in tensors.items():
        weights.fill_("norm" in name)
    for name in ("fc", f"{attention}.v_proj", f"{attention}.o_proj"):
        tensors[f"{name}.weight"] = torch.eye(64)
    if "lm_head.weight" in tensors:
        tensors["lm_head.weight"] = load_file(target / "model.safetensors")["lm_head.weight"]
    # All keys are alike but for RoPE, and the query is a key that has been turned back.
    back = PERIOD + (format in ("z-lab", "dflash")) - late
    angles = torch.tensor(-back * LAYER["rope_theta"] ** -(np.arange(32) / 32)).float()
    tensors[f"{attention}.q_proj.bias"] = torch.cat([angles.cos(), angles.sin()])
    tensors[f"{attention}.k_proj.bias"][:32] = 1
    tensors[f"{attention}.q_norm.weight"] *= 40
    return drafter

"""Tiny GGUF files, written by the gguf package from a transformers checkpoint."""

import json

import gguf
import numpy as np
from safetensors.torch import load_file

Type = gguf.GGMLQuantizationType
KINDS = [
    *("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K"),
    *("IQ4_NL", "IQ4_XS", "MXFP4"),
]
CONVERTED = [
    *("Q2_K", "Q3_K", "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"),
    *("TQ1_0", "TQ2_0", "NVFP4"),
]


def stored_as(kind, weights):
    """The package cannot round to K and IQ types, so they get random blocks with small scales."""
    if not kind.endswith("_K") and not kind.startswith(("IQ", "NV")):
        return gguf.quants.quantize(weights, Type[kind])
    count, size = gguf.GGML_QUANT_SIZES[Type[kind]]
    random = np.random.default_rng(abs(int(weights.sum() * 1000)))
    blocks = random.integers(0, 256, (weights.size // count, size), np.uint8)
    if kind == "NVFP4":
        blocks[:, :4] &= 0x1F
    elif kind == "IQ1_M":  # its scale is spread over the top bits of four words
        blocks[:, -1] = blocks[:, -1] & 0x0F | 0x20
    else:
        known = {
            "Q4_K": [2e-4, 15e-4],
            "Q5_K": [1e-4, 15e-4],
            "Q2_K": [1e-2, 1e-2],
            "IQ4_NL": [2e-3],
        }
        scales = random.uniform(0.5, 1.5, (len(blocks), 1)) * known.get(kind, [4e-5])
        scales = scales.astype(np.float16).view(np.uint8)
        at_the_end = kind in ("Q2_K", "Q3_K", "Q6_K")
        blocks[:, slice(-scales.shape[1], None) if at_the_end else slice(scales.shape[1])] = scales
    return blocks.reshape(len(weights), -1)


def add_tokenizer(writer, folder, pre="gpt-2"):
    definition = json.loads((folder / "tokenizer.json").read_text())
    added = {token["content"]: token for token in definition["added_tokens"]}
    ids = definition["model"]["vocab"] | {text: token["id"] for text, token in added.items()}
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_types([3 if token in added else 1 for token in tokens])
    merges = [m if isinstance(m, str) else " ".join(m) for m in definition["model"]["merges"]]
    if merges:
        writer.add_token_merges(merges)
    writer.add_chat_template(
        json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    )
    writer.add_eos_token_id(ids["<|im_end|>"])


def write_gguf(folder, path, kind_of=lambda name: "F32", edit=None, **options):
    """Follows llama.cpp's conventions for names, for the order of rows and for Gemma's norms."""
    from transformers import AutoConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    config = AutoConfig.from_pretrained(folder)
    arch = {"mistral": "llama", "gemma3_text": "gemma3"}.get(config.model_type, config.model_type)
    heads, layers = config.num_attention_heads, config.num_hidden_layers
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    writer = gguf.GGUFWriter(path, arch, **options)
    writer.add_block_count(layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(int(head_dim * rope.get("partial_rotary_factor", 1)))
    if getattr(config, "sliding_window", None):
        writer.add_sliding_window(config.sliding_window)
    if arch == "gemma3":
        writer.add_rope_freq_base_swa(config.rope_parameters["sliding_attention"]["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if rope["rope_type"] == "llama3":
        usual = rope["rope_theta"] ** -(np.arange(0, head_dim, 2) / head_dim)
        scaled = ROPE_INIT_FUNCTIONS["llama3"](config)[0].numpy()
        writer.add_tensor("rope_freqs.weight", np.float32(usual / scaled))
    if rope["rope_type"] == "longrope":
        writer.add_rope_scaling_attn_factors(ROPE_INIT_FUNCTIONS["longrope"](config)[1])
        for length in ("long", "short"):
            writer.add_tensor(f"rope_factors_{length}.weight", np.float32(rope[f"{length}_factor"]))
    add_tokenizer(writer, folder)

    [number] = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == arch)
    names = gguf.get_tensor_name_map(number, layers)
    for theirs, tensor in load_file(folder / "model.safetensors").items():
        name, values = names.get_name(theirs, (".weight", ".bias")), tensor.float().numpy()
        if arch == "gemma3" and "norm" in name:
            values = values + 1
        if arch in ("llama", "smollm3") and name.split(".")[-2] in ("attn_q", "attn_k"):
            halves = values.reshape(-1, 2, head_dim // 2, *values.shape[1:])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        kind = kind_of(name) if values.ndim == 2 else "F32"
        writer.add_tensor(name, stored_as(kind, values), raw_dtype=Type[kind])
    if edit:
        edit(writer)
    return finish(writer, path)


def settings_changed(changes):
    """An `edit`. None removes a key."""

    def edit(writer):
        for key, value in changes.items():
            writer.kv_data[0].pop(key, None)
            if value is not None:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    return edit


def finish(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path

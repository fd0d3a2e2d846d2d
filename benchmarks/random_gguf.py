"""Writes a GGUF file of a real model's shape with random weights, for Forerun and llama.cpp."""

import argparse
import math
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray
from tokenizers.pre_tokenizers import ByteLevel

from forerun.models.spec import ModelSpec, read_spec
from forerun.weights.gguf.gguf_names import gguf_names
from forerun.weights.gguf.header import read_header
from forerun.weights.gguf.metadata import model_config
from forerun.weights.packed.layout import PRECISIONS, Layout, Tensor
from forerun.weights.places import Locator
from shapes import GGUF_SHAPES

Type = gguf.GGMLQuantizationType
_TABLES = ("embedding", "head", "layer_table", "layer_table_projection")
_NOISE_BLOCKS = 100_003
_BARE = ("ssm_a.weight", "ssm_dt.bias.weight")  # the converter leaves out their ending


def _writer(
    path: Path, architecture: str, vocabulary: int, keys: dict[str, Any]
) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(path, architecture)
    common = {
        "context_length": 8192,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e6,
    }
    for key, value in (common | keys).items():
        kind = (
            gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        )
        writer.add_key_value(f"{architecture}.{key}", value, kind)
    tokens = [*sorted(ByteLevel.alphabet()), "ab"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens + [f"x{id}" for id in range(len(tokens), vocabulary)])
    writer.add_token_merges(["a b"])
    if architecture == "gemma4":
        writer.add_tensor("rope_freqs.weight", np.array([1] * 64 + [1e30] * 192, np.float32))
    return writer


def _finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _spec(path: Path, architecture: str, vocabulary: int, keys: dict[str, Any]) -> ModelSpec:
    """From a file that has only the metadata."""
    _finish(_writer(path, architecture, vocabulary, keys))
    sizes = dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), vocabulary)
    tied = {"tie_word_embeddings": architecture == "gemma4"}
    return read_spec(model_config(read_header(path)) | sizes | tied)


def _floats(tensor: Tensor, random: np.random.Generator) -> NDArray[np.float32]:
    if len(tensor.shape) > 1:
        return random.normal(0, 0.02, tensor.shape).astype(np.float32)
    return np.full(tensor.shape, -0.1 if "decay_scale" in tensor.role else 1, np.float32)


def write(path: Path, shape: str, kind: Type, layers: int | None) -> None:
    """The tables are Q8_0. Routers, norms and other small tensors are floats."""
    architecture, vocabulary, keys = GGUF_SHAPES[shape]
    keys = keys | ({"block_count": layers} if layers else {})
    spec, random = _spec(path, architecture, vocabulary, keys), np.random.default_rng(0)
    values = random.normal(0, 0.02, (_NOISE_BLOCKS, 32)).astype(np.float32)
    noise = {one: gguf.quantize(values, one) for one in (kind, Type.Q8_0)}
    writer, locator = _writer(path, architecture, vocabulary, keys), Locator(spec, gguf_names(spec))
    plans: dict[str, tuple[Tensor, tuple[int, ...], Type]] = {}
    for tensor in Layout(spec, PRECISIONS["q8"]).distinct_tensors:
        place = locator.place(tensor)
        name = place.name.removesuffix(".weight") if place.name.endswith(_BARE) else place.name
        name = name.replace("ffn_norm", "post_attention_norm") if shape == "qwen3.5" else name
        is_float = tensor.format is None or tensor.role.endswith("router")
        own = Type.F32 if is_float else Type.Q8_0 if tensor.role in _TABLES else kind
        plans[name] = tensor, place.shape, own
    rope = writer.tensors[0].pop("rope_freqs.weight", None)
    for name, (_, size, own) in plans.items():
        count, block_bytes = gguf.GGML_QUANT_SIZES[own]
        writer.add_tensor_info(
            name, size, np.dtype("f4"), math.prod(size) // count * block_bytes, own
        )
    if rope:
        writer.add_tensor_info("rope_freqs.weight", rope.shape, np.dtype("f4"), rope.nbytes)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor, size, own in plans.values():
        if own == Type.F32:
            writer.write_tensor_data(_floats(tensor, random))
        else:
            blocks = np.roll(noise[own], random.integers(_NOISE_BLOCKS), 0)
            writer.write_tensor_data(np.resize(blocks, (math.prod(size) // 32, blocks.shape[1])))
    if rope and rope.tensor is not None:
        writer.write_tensor_data(rope.tensor)
    writer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=GGUF_SHAPES)
    parser.add_argument("path", type=Path)
    parser.add_argument("--type", choices=["Q4_0", "Q8_0"], default="Q4_0")
    parser.add_argument("--layers", type=int)
    options = parser.parse_args()
    write(options.path, options.shape, getattr(Type, options.type), options.layers)

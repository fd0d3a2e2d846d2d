"""Compiles the launches of a Llama 3 8B layer for a compute capability, without a GPU.

Prints each kernel's name and its bytes of shared memory.
"""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from forerun.backends.gpu import matmul, ranking
from forerun.backends.gpu.norms import add_and_normalise
from forerun.backends.gpu.paged_attention import AttentionWeights, attend
from forerun.backends.gpu.slot_copies import copy_slots
from forerun.backends.pass_result import Scoring
from forerun.models.layers import Attention
from forerun.models.rope import Rope

TYPES = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int32: "*i32", torch.int64: "*i64"}


def compile_launch(kernel, *values, grid, warmup, **options):
    signature, constants, hints = {}, {}, {}
    for index, (parameter, value) in enumerate(zip(kernel.params, values, strict=True)):
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        elif isinstance(value, torch.Tensor):
            signature[parameter.name], hints[index,] = TYPES[value.dtype], [["tt.divisibility", 16]]
        else:
            signature[parameter.name] = "fp32" if isinstance(value, float) else "i32"
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    compiled = triton.compile(ASTSource(kernel, signature, constants, hints), target, options)
    assert compiled.asm["cubin"]
    print(kernel.__name__, compiled.metadata.shared)


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def main():
    triton.JITFunction.run = compile_launch
    qkv, layout = matmul.Matrix(empty(6144, 4096), empty(6144)), empty(999, dtype=torch.int32)
    for tile in matmul.TILES:
        parts = matmul.partial_products(empty(tile.rows, 4096), qkv)
    matmul.gated_product(empty(1, 4096), matmul.Matrix(empty(28672, 4096)))
    head, columns = matmul.Matrix(empty(32000, 4096)), empty(32000, dtype=torch.int64)
    logits = matmul.logits(empty(1, 4096), layout[:1], head, 128256, columns)
    ranking.summarise(logits, [0], logits, [Scoring()], 8, 4)

    spec = Attention(
        hidden=4096,
        heads=32,
        kv_heads=8,
        head_dim=128,
        score_scale=0.1,
        rope=Rope(),
        window=0,
        head_norms=True,
        output_norm=False,
    )
    layer = AttentionWeights(
        spec, empty(8192, 2, 64, dtype=torch.float32), empty(128), empty(128), 1e-6
    )
    attend(parts, layout, empty(2, 4096, 1024), layer)
    residual = empty(len(parts[0]), 4096, dtype=torch.float32)
    add_and_normalise(residual, parts, empty(4096), 1e-6, layout, columns, 2)
    copy_slots(empty(64, 4096, 1024), [(3, 1)])


if __name__ == "__main__":
    main()

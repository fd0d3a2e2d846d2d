"""Compiles kernels for a compute capability through Triton's own launcher, without a GPU.

They are those of a Llama 3 8B layer or, given a folder, those of whole requests to that model.
Prints each kernel's name and its bytes of shared memory.
"""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from forerun import LLM, SamplingParams
from forerun.backends.pass_result import Scoring
from forerun.backends.triton import matmul, ranking, self_check
from forerun.backends.triton.norms import add_and_normalise
from forerun.backends.triton.paged_attention import AttentionWeights, attend
from forerun.backends.triton.slot_copies import copy_slots
from forerun.models.layers import Attention
from forerun.models.rope import Rope
from forerun.runtime import speculators

LAUNCH = triton.JITFunction.run


def compile_launch(kernel, *values, warmup, **options):
    compiled = LAUNCH(kernel, *values, warmup=True, **options)
    assert compiled.asm["cubin"]
    print(kernel.__name__, compiled.metadata.shared)


def zeroing(make):
    return lambda *values, **options: make(*values, **options).zero_()


def answer_requests(folder):
    """No kernel runs, so their results are the zeros that they would have overwritten."""
    for owner, name in ((torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty")):
        setattr(owner, name, zeroing(getattr(owner, name)))
    self_check.first_fault = lambda *_: None
    speculators.warm_up = lambda backend, _: dict.fromkeys(backend.padded_sizes, 1.0)
    llm = LLM(
        folder, backend="torch", precision="bf16", draft=folder, draft_tokens=2, memory="64MB"
    )
    assert llm.backend.startswith("Triton")
    sampled = {"temperature": 1, "top_p": 0.9, "logprobs": 2, "logit_bias": {1: 1}}
    for options in ({}, sampled):
        assert len(llm.generate("Hi", SamplingParams(max_tokens=5, **options)).token_ids) == 5


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def launch_a_large_layer():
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
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", int(sys.argv[1]), 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
    )
    triton.runtime.driver.set_active(driver)
    triton.JITFunction.run = compile_launch
    answer_requests(sys.argv[2]) if sys.argv[2:] else launch_a_large_layer()

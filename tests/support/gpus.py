"""The Triton kernels run on a GPU if there is one, and otherwise in Triton's interpreter."""

from dataclasses import replace

import numpy as np
import torch
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, interpreter_builder

from forerun.backends.triton import graphs, self_check, triton_backend, triton_head

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The interpreter's products of bf16 are wrong.
DTYPES = [torch.float32, torch.float16, *[torch.bfloat16] * (DEVICE == "cuda")]


def _dot_in_order(_builder, left, right, total, *_options):
    """Adds term after term, as a GPU does. The interpreter's BLAS has an order for each shape."""
    terms = left.data.astype(np.float32).T[:, :, None] * right.data.astype(np.float32)[:, None]
    return TensorHandle(np.concatenate([total.data[None], terms]).sum(0), total.dtype.scalar)


InterpreterBuilder.create_dot = _dot_in_order
# Its checks for overflow take a third of its time.
interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)


def hurry_the_interpreter(patch, checks=False):
    """It takes milliseconds for each row, so it gets few sizes, and a self-check only if asked."""
    if DEVICE == "cpu":
        for owner in (graphs, triton_head):
            patch(owner, "PADDED_SIZES", (1, 4))
        for owner in (triton_backend.TritonBackend, triton_head.TritonDraftHead):
            patch(owner, "padded_sizes", (1, 4))
        patch(self_check, "TILES", self_check.TILES[:1])
        if not checks:
            patch(self_check, "first_fault", lambda *_: None)

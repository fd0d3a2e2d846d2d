"""Copies of checkpoints with FP8 or MXFP4 weights."""

import shutil

import torch
from safetensors.torch import load_file, save_file

from checkpoints import edit_json


def rewritten(source, folder, change, method=None):
    """`change` gives the tensors that stand for one."""
    shutil.copytree(source, folder)
    tensors = {}
    for name, values in load_file(source / "model.safetensors").items():
        tensors |= change(name, values) or {name: values}
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", **({"quantization_config": method} if method else {}))
    return folder


def as_mxfp4(source, folder):
    """gpt-oss with random blocks for its experts."""
    torch.manual_seed(0)

    def change(name, values):
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return None
        experts, inputs, outputs = values.shape
        shape = experts, outputs, inputs // 32
        return {
            f"{name}_blocks": torch.randint(0, 256, (*shape, 16), dtype=torch.uint8),
            f"{name}_scales": torch.randint(120, 124, shape, dtype=torch.uint8),
        }

    return rewritten(source, folder, change, {"quant_method": "mxfp4"})


def as_fp8(source, folder, block, suffix, method):
    """Returns it, and a copy in floats of what it stands for. A block's side may be None: all."""
    exact = {}

    def change(name, values):
        if values.dim() != 2 or not name.endswith("proj.weight"):
            return None
        sides = [side or size for side, size in zip(block, values.shape, strict=True)]
        scales = torch.nn.functional.max_pool2d(values.float().abs()[None], sides, ceil_mode=True)[
            0
        ]
        scales = 2 ** (scales / 448).log2().ceil()  # so that the product fits in bf16
        each = scales.repeat_interleave(sides[0], 0).repeat_interleave(sides[1], 1)
        each = each[: len(values), : values.shape[1]]
        rounded = (values / each).to(torch.float8_e4m3fn)
        exact[name] = {name: rounded.float() * each}
        return {name: rounded, name + suffix: scales if any(block) else scales[0, 0]}

    return (
        rewritten(source, folder / "fp8", change, method),
        rewritten(source, folder / "floats", lambda name, _: exact.get(name)),
    )

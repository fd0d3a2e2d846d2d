"""Chooses PyTorch devices and dtypes, and measures a device's memory and speed."""

import contextlib
import time
from typing import Any

import torch

from forerun.errors import InputError
from forerun.system.memory import available_memory

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
# The rest of a GPU's memory is for a pass's own tensors.
_USABLE_MEMORY_SHARE = 0.85
# Of the usable memory. Larger weights are spread over all GPUs.
_MAX_WEIGHTS_SHARE = 0.9
# Prompt tokens in one pass. At this size a GPU is well past being memory-bound.
GPU_CHUNK_TOKENS = 512


def best_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda")
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def named_device(name: str | None) -> torch.device:
    if name is None:
        return best_device()
    kind, _, number = name.partition(":")
    present = {
        "cpu": 1,
        "cuda": torch.cuda.device_count(),
        "mps": torch.backends.mps.is_available(),
    }
    if int(number or 0) >= present[kind]:
        raise InputError(
            f"PyTorch {torch.__version__} sees no device {name}; install a build for your GPU, "
            "or choose another device"
        )
    return torch.device(name)


def chosen_dtype(precision: str, device: torch.device, stored: object) -> torch.dtype:
    if precision != "auto":
        return _DTYPES[precision]
    halves = (torch.float16, torch.bfloat16) if device.type != "cpu" else ()
    dtype = next((dtype for dtype in halves if dtype == stored), torch.float32)
    return torch.float16 if dtype == torch.bfloat16 and predates_ampere(device) else dtype


def predates_ampere(device: torch.device) -> bool:
    """Whether this is an NVIDIA GPU that only emulates bf16, like the T4 and V100."""
    nvidia = device.type == "cuda" and not torch.version.hip
    return nvidia and torch.cuda.get_device_capability(device) < (8, 0)


def mixed_precision(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Autocasts to bf16 if the device has instructions for it. Emulation is slower than fp32."""
    on_cpu = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()  # AMX implies it
    if on_cpu or (device.type == "cuda" and not predates_ampere(device)):
        return torch.autocast(device.type, torch.bfloat16)
    return contextlib.nullcontext()


def agreement_tolerance(dtype: torch.dtype) -> float:
    """How far two correct computations of logits may differ, as a fraction of their spread."""
    return 1e-3 if dtype == torch.float32 else 0.1


def dtype_name(dtype: torch.dtype) -> str:
    return next(name for name, known in _DTYPES.items() if known == dtype)


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()  # PyTorch's allocator keeps an unloaded model's memory
        return int(_USABLE_MEMORY_SHARE * torch.cuda.mem_get_info(device)[0])
    # An Apple GPU shares the system's memory, and commits it at once.
    return available_memory() // (2 if device.type == "mps" else 1)


def enough_devices(first: torch.device, weight_bytes: int) -> list[torch.device]:
    """The devices for a model. Plain "cuda" means every GPU if the weights do not fit on one."""
    if first != torch.device("cuda") or weight_bytes < _MAX_WEIGHTS_SHARE * free_memory(first):
        return [first]
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]


def measure_flops(device: torch.device) -> float:
    """Floating-point operations per second, timed on float32 matrix products."""
    size, times = 768, []
    matrix = torch.ones((size, size), device=device)
    for _ in range(3):
        started = time.perf_counter()
        torch.mm(matrix, matrix)
        synchronize(device)
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif device.type == "mps":
        torch.mps.synchronize()


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Copies values to the device without the synchronisation of an ordinary copy."""
    return torch.as_tensor(values, dtype=dtype).to(device, non_blocking=device.type == "cuda")


def on_device(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Makes `device` current, since Triton launches on the current GPU, not its tensors' GPU."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()

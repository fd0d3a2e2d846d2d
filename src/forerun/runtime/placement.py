"""Chooses the backend, precision and device of each model."""

import importlib.util

from forerun._native import Format
from forerun.config import EngineConfig
from forerun.errors import InputError, ModelError
from forerun.runtime.head_checkpoint import HeadCheckpoint
from forerun.runtime.loaders.native_loaders import (
    ModelLoader,
    NativeHeadLoader,
    NativeLoader,
    TargetLoader,
)
from forerun.runtime.model import Model
from forerun.utils.machine import may_have_gpu
from forerun.weights.layout import PRECISIONS, Precision

# Replayed on the 135M drafter, q8 gained less than it cost, and a q4 output matrix saved less time
# than it lost in acceptance.
_DRAFT_PRECISION = PRECISIONS["q4"]
# A head's output matrix is a third of its step, so there q4 pays.
_HEAD_PRECISION = Precision("q4", Format.q4, Format.q4, (("fuse", Format.q8),))


def place_target(model: Model, config: EngineConfig) -> TargetLoader:
    precision = config.precision
    native_only = "GGUF" if model.is_gguf else precision if precision in ("q8", "q4") else None
    torch_only = _needs_torch(config)
    if native_only and torch_only:
        raise InputError(
            f"{native_only} runs only on the native backend, and {torch_only} needs PyTorch; "
            "leave one out"
        )
    if torch_only and config.backend == "native":
        raise InputError(f"{torch_only} needs PyTorch; leave out it or --backend native")
    if torch_only:
        return _on_torch(model, precision, config.device, config, torch_only)
    if not native_only and config.backend == "auto":
        if model.not_native:
            return _on_torch(model, precision, config.device, config, model.not_native)
        if config.device is None and "self" not in config.drafts and _sees_a_gpu():
            return _on_torch(model, precision, None, config, "a GPU")
    if precision == "auto":
        return NativeLoader(model, model.checkpoint.own_precision(model.spec) or PRECISIONS["q8"])
    return NativeLoader(model, PRECISIONS[precision])


def place_drafter(model: Model, target: TargetLoader, config: EngineConfig) -> ModelLoader:
    device = config.draft_device
    if model.is_gguf:
        if device not in (None, "cpu"):
            raise InputError("a GGUF drafter runs on the CPU; leave out --draft-device")
    elif not isinstance(target, NativeLoader):
        precision = "auto" if device else config.precision
        return _on_torch(model, precision, device or config.device, config, "this drafter")
    elif device not in (None, "cpu") or (model.not_native and config.backend == "auto"):
        return _on_torch(model, "auto", device, config, model.not_native or "--draft-device")
    return NativeLoader(model, model.checkpoint.own_precision(model.spec) or _DRAFT_PRECISION)


def place_head(head: HeadCheckpoint, target: TargetLoader, config: EngineConfig) -> ModelLoader:
    device = config.draft_device
    if isinstance(target, NativeLoader) and device in (None, "cpu"):
        return NativeHeadLoader(head, _HEAD_PRECISION)
    _require_torch(head.name, "--draft-device")
    from forerun.runtime.loaders.torch_loaders import TorchHeadLoader

    return TorchHeadLoader(head, device or config.device)


def place_self_drafter(target: TargetLoader) -> TargetLoader:
    if isinstance(target, NativeLoader):
        part = NativeLoader(target.model, _DRAFT_PRECISION, borrows_kv=True)
        if target.precision.layers.name not in ("q4", "q4_1", "q4_k"):
            return part
    raise InputError(
        "--draft self drafts with the target at q4, so it needs the native backend and more bits "
        "than that, such as --precision bf16 or q8"
    )


def _needs_torch(config: EngineConfig) -> str | None:
    if config.backend == "torch":
        return "--backend torch"
    if config.precision in ("fp32", "fp16"):
        return f"--precision {config.precision}"
    return None if config.device in (None, "cpu") else f"--device {config.device}"


def has_torch() -> bool:
    return all(importlib.util.find_spec(name) for name in ("torch", "transformers"))


def _require_torch(name: str, reason: str) -> None:
    if not has_torch():
        raise ModelError(
            f"{name}: {reason} needs the PyTorch backend; run pip install 'forerun[torch]'"
        )


def _sees_a_gpu() -> bool:
    """Importing torch takes seconds, so the system is asked first."""
    if not may_have_gpu() or not has_torch():
        return False
    from forerun.backends.pytorch.devices import best_device

    return best_device().type != "cpu"


def _on_torch(
    model: Model, precision: str, device: str | None, config: EngineConfig, reason: str
) -> TargetLoader:
    _require_torch(model.name, reason)
    from forerun.runtime.loaders.torch_loaders import TorchLoader

    return TorchLoader(model, precision, device, config.threads)

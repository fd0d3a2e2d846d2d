"""Chooses the target's backend, precision and device."""

import importlib.util
import logging

from forerun.config import SELF, EngineConfig
from forerun.errors import InputError, ModelError, how_to_add
from forerun.runtime.loaders.base import TargetLoader
from forerun.runtime.loaders.native_loaders import NativeLoader
from forerun.runtime.model import Model
from forerun.system.gpu_drivers import may_have_gpu
from forerun.utils.bugs import one_line
from forerun.weights.packed.layout import PRECISIONS

_log = logging.getLogger("forerun")


def place_target(config: EngineConfig, model: Model | None = None) -> TargetLoader:
    """Chooses the target's loader, and reads no weights. `model` spares opening it again."""
    model, precision = model or Model.open(config.model), config.precision
    native_only, torch_only = _needs_native(model, config), _needs_torch(config)
    if native_only and torch_only:
        raise InputError(
            f"{native_only} runs only on the native backend, and {torch_only} needs PyTorch; "
            "leave one out"
        )
    if torch_only and config.backend == "native":
        raise InputError(f"{torch_only} needs PyTorch; leave out it or --backend native")
    if torch_only:
        return on_torch(
            model, precision, config.device, config, torch_only, config.backend == "auto"
        )
    if not native_only and not model.is_quantised and config.backend == "auto":
        if model.not_native:
            return on_torch(
                model, precision, config.device, config, model.not_native, announces=True
            )
        if config.device is None and _suits_torch(model, config) and _sees_a_gpu():
            try:
                return on_torch(model, precision, None, config, "a GPU", announces=True)
            except ModelError as error:
                return native_instead(model, config, error)
    return on_native(model, config)


def is_optional(target: TargetLoader, config: EngineConfig) -> bool:
    """Whether the target is on PyTorch only because `auto` chose that."""
    is_free = config.backend == "auto" and not _needs_torch(config) and not target.model.not_native
    return is_free and not isinstance(target, NativeLoader)


def native_instead(model: Model, config: EngineConfig, failure: Exception) -> TargetLoader:
    _log.warning("%s runs on the CPU, since PyTorch failed: %s", model.name, one_line(failure))
    return on_native(model, config)


def on_native(model: Model, config: EngineConfig) -> TargetLoader:
    precision = config.precision
    own = model.checkpoint.own_precision(model.spec) if precision == "auto" else None
    formats = own or PRECISIONS["q8" if precision == "auto" else precision]
    return NativeLoader(model, formats, quantises_kv=config.kv_precision == "q8")


def _needs_native(model: Model, config: EngineConfig) -> str | None:
    if model.is_gguf or model.pooling:
        return "GGUF" if model.is_gguf else "an embedding model"
    if config.precision in ("q8", "q4"):
        return config.precision
    return "--kv-precision q8" if config.kv_precision == "q8" else None


def _needs_torch(config: EngineConfig) -> str | None:
    if config.backend == "torch":
        return "--backend torch"
    if config.precision in ("fp32", "fp16"):
        return f"--precision {config.precision}"
    return None if config.device in (None, "cpu") else f"--device {config.device}"


def _suits_torch(model: Model, config: EngineConfig) -> bool:
    """Whether speculation works on PyTorch, which cannot rewind a recurrent state."""
    recurrent = len(model.spec.attentions) < len(model.spec.layers)
    return not recurrent and SELF not in config.drafters


def has_torch() -> bool:
    return all(importlib.util.find_spec(name) for name in ("torch", "transformers"))


def require_torch(name: str, reason: str) -> None:
    if not has_torch():
        raise ModelError(f"{name}: {reason} needs the PyTorch backend; {how_to_add('torch')}")


def _sees_a_gpu() -> bool:
    """Whether there is a GPU other than Apple's, which is used only on request."""
    if not may_have_gpu() or not has_torch():  # PyTorch takes seconds to import
        return False
    from forerun.backends.pytorch.devices import best_device

    return best_device().type == "cuda"


def on_torch(
    model: Model,
    precision: str,
    device: str | None,
    config: EngineConfig,
    reason: str,
    announces: bool = False,
) -> TargetLoader:
    require_torch(model.name, reason)
    from forerun.runtime.loaders.torch_loaders import TorchLoader

    return TorchLoader(model, precision, device, config.threads, reason if announces else None)

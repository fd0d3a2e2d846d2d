"""Puts a loaded PyTorch model or draft head on the Triton kernels, or warns why it cannot."""

import importlib.util
import logging
import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from forerun.backends.base import PAGE_SLOTS, DraftHeadBackend, TargetBackend
from forerun.backends.pytorch import devices
from forerun.backends.pytorch.head_network import DraftHeadNetwork
from forerun.errors import ModelError, Unsupported
from forerun.kv.pages import PagePool
from forerun.runtime.loaders.base import MemoryPlan
from forerun.runtime.model import Model
from forerun.utils.bugs import one_line
from forerun.utils.checks import check_choice

_Loaded = TypeVar("_Loaded")

_log = logging.getLogger("forerun")


def triton_model(
    model: Model, network: Any, plan: MemoryPlan, context: int, rope_context: int
) -> TargetBackend | None:
    def load() -> TargetBackend:
        from forerun.backends.triton.layer_stack import check_supported
        from forerun.backends.triton.self_check import first_fault
        from forerun.backends.triton.triton_backend import TritonBackend

        if model.not_native:
            raise Unsupported(model.not_native)
        check_supported(model.spec)
        pool = PagePool(plan.pages, PAGE_SLOTS, max_idle=plan.idle_pages)
        backend = TritonBackend(network, model.spec, pool, context, rope_context)
        if fault := first_fault(backend, network):
            raise ModelError(f"they failed their self-check, as {fault}")
        return backend

    return _attempt(model.name, network.device, load)


def triton_head(
    name: str, network: DraftHeadNetwork, token_ids: torch.Tensor, context: int, pool: PagePool
) -> DraftHeadBackend | None:
    def load() -> DraftHeadBackend:
        from forerun.backends.triton.triton_head import TritonDraftHead

        return TritonDraftHead(network, token_ids, context, pool)

    return _attempt(name, network.device, load)


def _attempt(name: str, device: torch.device, load: Callable[[], _Loaded]) -> _Loaded | None:
    """Returns `load()`, or None if the Triton kernels are off, unsupported or fail.

    FORERUN_TRITON=0 turns them off, and 1 tries them on any device, as in Triton's interpreter.
    """
    wanted = check_choice(
        "FORERUN_TRITON", os.environ.get("FORERUN_TRITON") or "auto", ["auto", "0", "1"]
    )
    if wanted == "0" or (wanted == "auto" and device.type != "cuda"):
        return None
    if not importlib.util.find_spec("triton"):
        reason = "Triton is not installed"
    elif wanted == "auto" and devices.predates_ampere(device):
        reason = "they need a GPU of compute capability 8.0 or more"
    else:
        try:
            return load()
        except Unsupported as error:
            reason = f"they lack {error}"
        except ModelError as error:
            reason = str(error)
        except Exception as error:  # a compiler and a driver may fail in any way
            reason = f"they failed with {one_line(error)}"
    _log.warning(
        "%s runs without the Triton kernels, so more slowly, and speculation keeps only its "
        "distribution: %s",
        *(name, reason),
    )
    return None

"""Limits on PyTorch in a process that was forked after a model had been loaded."""

import logging

import torch

from forerun.errors import ForerunError
from forerun.system.signals import after_fork

_used: set[str] = set()  # device types that have held a model
_inherited: set[str] = set()  # device types that did so before a fork

_log = logging.getLogger("forerun")


def check_usable(device: torch.device) -> None:
    if device.type != "cpu" and device.type in _inherited:
        raise ForerunError(
            f"this process was forked from one that used {device.type}, which does not survive a "
            "fork; start processes with multiprocessing's spawn method"
        )


def start_using(device: torch.device, threads: int | None = None) -> None:
    """Records the device's use, and sets PyTorch's threads. Call it before loading a model."""
    _used.add(device.type)
    if threads and not _inherited:
        torch.set_num_threads(threads)
    elif threads and threads > 1:
        _log.warning(
            "PyTorch runs on one thread in a forked process; for more, start processes with "
            "multiprocessing's spawn method"
        )


def _after_fork() -> None:
    _inherited.update(_used)
    if _inherited:  # OpenMP would wait for ever for the parent's threads
        torch.set_num_threads(1)


after_fork(_after_fork)

"""Looks for a GPU's driver, which is much quicker than importing PyTorch to ask."""

import os


def may_have_gpu() -> bool:
    """By the drivers of NVIDIA, AMD and Windows' Linux."""
    drivers = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
    return any(map(os.path.exists, drivers))

"""Looks for a GPU's driver, which is much quicker than importing PyTorch to ask."""

import os


def may_have_gpu() -> bool:
    """Whether a GPU driver of NVIDIA, AMD or WSL is present."""
    drivers = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
    on_windows = os.path.expandvars(r"%SystemRoot%\System32\nvcuda.dll")
    return any(map(os.path.exists, (*drivers, on_windows)))

"""The few operations on a row of logits that depend on where it lies."""

import numpy as np

from forerun.sampling.rows_on_host import OnHost
from forerun.utils.arrays import Logits

_ON_HOST = OnHost()


def operations(row: Logits) -> OnHost:
    if isinstance(row, np.ndarray):
        return _ON_HOST
    from forerun.sampling.rows_on_device import ON_DEVICE

    return ON_DEVICE

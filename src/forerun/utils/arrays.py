"""The types of arrays that pass between packages."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float32]
# A numpy array or a torch tensor: whichever the backend that made it uses.
Array: TypeAlias = Any

"""NumPy types shared by the contract."""

from typing import Any, Literal, TypeAlias

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Floats: TypeAlias = NDArray[np.float32]
Indices: TypeAlias = NDArray[np.signedinteger[Any]]
FloatName: TypeAlias = Literal["float16", "bfloat16", "float32"]

FLOAT_NAMES: tuple[FloatName, ...] = ("float16", "bfloat16", "float32")

"""What a 1-D transport problem consists of, besides the points."""

from typing import NamedTuple

import numpy as np
from torch import Tensor


class Matching(NamedTuple):
    """The cost's order, normalised weights (None for equal ones), and whether to keep to plain torch."""

    p: float
    a_weights: Tensor | None = None
    b_weights: Tensor | None = None
    portable: bool = False

    def is_one_to_one(self, a: Tensor | np.ndarray, b: Tensor | np.ndarray) -> bool:
        """Whether the i-th smallest of ``a`` simply goes to the i-th smallest of ``b``."""
        return self.a_weights is None and self.b_weights is None and a.shape[1] == b.shape[1]

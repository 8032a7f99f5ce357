"""What a 1-D transport problem consists of, besides the points."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

# Cumulative weights are rounded sums, so levels that should be equal differ by up to this mass.
DUST = 1e-14


class Matching(NamedTuple):
    """The settings of 1-D transport, taken as given by ``line_costs``, ``slice_costs`` and ``mean_slice_cost``.

    Attributes:
        p: The cost's order.
        a_weights: float64 weights that sum to one, or None for equal ones. The shape is (n,), or (pairs, n) in a batch.
        b_weights: The same for the second cloud.
        portable: Keep to plain torch.
    """

    p: float
    a_weights: Tensor | None = None
    b_weights: Tensor | None = None
    portable: bool = False

    def is_one_to_one(self, a: Tensor | np.ndarray, b: Tensor | np.ndarray) -> bool:
        """Whether the i-th smallest of each row of ``a`` simply goes to the i-th smallest of ``b``."""
        return self.a_weights is None and self.b_weights is None and a.shape[-1] == b.shape[-1]

    def of_pairs(self, pairs: int | slice) -> "Matching":
        """The settings for some pairs of a batch."""
        a, b = (None if weights is None else weights[pairs] for weights in (self.a_weights, self.b_weights))
        return Matching(self.p, a, b, self.portable)

"""Metric state for distances that need all rows at once."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from sw_lightning._common.checks import as_tensor, check_clouds, check_finite
from sw_lightning._common.numerics import widest_float


class RowsMetric(Metric):
    """Collects two clouds. Rows are stored flat, so that a rank that saw none still has a state of the right shape."""

    is_differentiable = False
    higher_is_better = False
    full_state_update = False
    plot_lower_bound = 0.0

    x: list[Tensor]
    y: list[Tensor]
    width: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("x", [], dist_reduce_fx="cat")
        self.add_state("y", [], dist_reduce_fx="cat")
        self.add_state("width", torch.tensor(0), dist_reduce_fx="max")

    def _add_rows(self, x: Tensor, y: Tensor) -> None:
        x, y = (rows.flatten(1) if rows.ndim > 2 else rows for rows in (as_tensor(x), as_tensor(y)))
        check_clouds(x, y, allow_empty=True)
        if int(self.width) not in (0, x.shape[1]):
            raise ValueError(f"this batch has {x.shape[1]} features and earlier ones {int(self.width)}; call reset()")
        self.width = torch.full_like(self.width, x.shape[1])
        for state, rows in ((self.x, x), (self.y, y)):
            state.append(rows.detach().to(self.device, widest_float(self.device), copy=True).flatten())

    def _list_dtypes(self) -> dict[str, torch.dtype]:
        return dict.fromkeys("xy", widest_float(self.device))

    def sync(self, *args: Any, **kwargs: Any) -> None:
        for name, dtype in self._list_dtypes().items():
            if isinstance(state := getattr(self, name), list) and not state:
                state.append(torch.empty(0, dtype=dtype, device=self.device))
        super().sync(*args, **kwargs)

    def _clouds(self) -> tuple[Tensor, Tensor]:
        if not self.width:
            raise ValueError(f"{type(self).__name__} has no samples; call update() before compute()")
        x, y = (dim_zero_cat(state).view(-1, int(self.width)) for state in (self.x, self.y))
        check_clouds(x, y)
        check_finite("x", x)
        check_finite("y", y)
        return x, y

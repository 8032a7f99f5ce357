"""A ray's speed."""

from torch import Tensor


def speed_from(squared: Tensor) -> Tensor:
    if (squared <= 0).any():
        raise ValueError("start and end are the same measure, so they define no ray; move the end")
    return squared.sqrt()

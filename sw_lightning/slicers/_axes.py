"""Slices along the principal axes of the difference between the clouds' covariances."""

import torch
from torch import Tensor

from sw_lightning._common.checks import check_count
from sw_lightning._common.numerics import unit
from sw_lightning.slicers._base import Clouds, Slicer


class AxesSlicer(Slicer):
    """``axes``: half of the slices are uniform, and half are eigenvectors of ``Cov(x) - Cov(y)``.

    A random direction sees about the mean of a covariance's eigenvalues, so uniform slices hardly notice a cloud that
    has lost rank. These axes are where one cloud is much wider or much narrower than the other. They are found by
    subspace iteration, with no matrix of d by d, from the batches since they were last found. Only calls in training
    mode change them. With labels, half of the uniform slices give way to directions between the classes' means.

    Args:
        rank: The most axes, which are those of the largest differences of either sign. Each call draws among them.
            None is a quarter of the slices, and at least 64.
        interval: The number of calls for which one set of axes is used.
    """

    def __init__(self, rank: int | None = None, interval: int = 8) -> None:
        super().__init__()
        if rank is not None:
            check_count("rank", rank)
        check_count("interval", interval)
        self.rank = rank
        self.interval = interval
        self._calls = 0
        # The axes in use, the basis that the next will lie in, and the sum of that basis times the differences.
        self._state: list[Tensor] = []

    def directions(self, clouds: Clouds, num_slices: int) -> Tensor:
        if self._state and self._state[0].shape[1] == clouds.dim:
            axes, basis, total = (part.to(clouds.x) for part in self._state)
            if self.training:
                total = total + _times_difference(basis, clouds)
                if self._calls % self.interval == 0:
                    axes, basis, total = _renewed(basis, total)
        else:
            axes, basis, total = _first(min(self.rank or max(64, num_slices // 4), clouds.dim), clouds)
        if self.training:
            self._calls += 1
            self._state = [axes, basis, total]
        count = -(-num_slices // 2)
        order = clouds.random.uniform(len(axes)).argsort().repeat(-(-count // len(axes)))
        others = clouds.uniform_directions(num_slices)[count:]
        if (means := clouds.class_means()) is not None and len(means) > 1:
            others[::2] = _between_classes(means, others[::2], clouds)
        return torch.cat([others, axes[order[:count]]])

    def get_extra_state(self) -> Tensor:
        """The number of calls and d, and then the three matrices."""
        head = torch.tensor([self._calls, self._state[0].shape[1] if self._state else 0], dtype=torch.float64)
        return torch.cat([head, *(part.cpu().double().flatten() for part in self._state)])

    def set_extra_state(self, state: Tensor) -> None:
        self._calls, dim = state[:2].round().long().tolist()
        self._state = list(state[2:].cpu().clone().view(3, -1, dim)) if dim else []


def _between_classes(means: Tensor, fallback: Tensor, clouds: Clouds) -> Tensor:
    """Directions from one class's mean to another's, along which a row of the wrong class stands out most."""
    first, offset = clouds.random.uniform(2, len(fallback))
    first = (first * len(means)).long()
    gaps = (means[first] - means[(first + 1 + (offset * (len(means) - 1)).long()) % len(means)]).nan_to_num(0, 0, 0)
    return unit(gaps.where(gaps.any(1, keepdim=True), fallback))


def _times_difference(basis: Tensor, clouds: Clouds) -> Tensor:
    """``basis (Cov(x) - Cov(y))``. A batch that is not finite counts as 0."""
    products = []
    for cloud, weights in ((clouds.x, clouds.x_weights), (clouds.y, clouds.y_weights)):
        if weights is None:
            centred = cloud - cloud.mean(0)
            products.append(basis @ centred.T @ centred / len(cloud))
        else:
            centred = cloud - weights.to(cloud) @ cloud
            products.append((basis @ centred.T * weights.to(cloud)) @ centred)
    return (products[0] - products[1]).nan_to_num(0, 0, 0)


def _first(rank: int, clouds: Clouds) -> list[Tensor]:
    if rank == clouds.dim:
        basis = torch.eye(rank).to(clouds.x)
    else:
        basis = _orthonormal(_times_difference(start := clouds.uniform_directions(rank), clouds), start)
    return _renewed(basis, _times_difference(basis, clouds))


def _renewed(basis: Tensor, total: Tensor) -> list[Tensor]:
    """Rayleigh and Ritz's axes within the basis, and the basis after one more step of the iteration."""
    total = total / total.abs().max().clamp_min(1e-30)
    rotation = torch.linalg.eigh((total @ basis.T).cpu())[1].to(basis)
    following = basis if len(basis) == basis.shape[1] else _orthonormal(total, basis)
    return [rotation.T @ basis, following, torch.zeros_like(total)]


def _orthonormal(rows: Tensor, fallback: Tensor) -> Tensor:
    """The ``fallback`` fills in where the difference has too low a rank."""
    rows = rows / rows.abs().max().clamp_min(1e-30) + 1e-3 * fallback
    return torch.linalg.qr(rows.T.cpu()).Q.T.to(rows).contiguous()

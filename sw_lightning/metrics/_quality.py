"""How good a translator's or a generator's outputs are, and what closed forms achieve on the same rows."""

import warnings
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from sw_lightning._common.checks import Array, as_points, check_clouds
from sw_lightning._common.gaussians import column_units
from sw_lightning._common.numerics import host_double, principal_scores
from sw_lightning._common.random import derived_generator, sample_rows
from sw_lightning.metrics._classifier import c2st
from sw_lightning.metrics._distances import SlicedWassersteinDistance, WassersteinDistance
from sw_lightning.transport import GaussianMap, covariance_factor, wasserstein_1d

_MOST_ROWS, _W2_ROWS = 20_000, 1000
_MIXTURE_PARTS, _MIXTURE_DIM, _MIXTURE_ROWS = 20, 64, 10_000
# Distances between samples move by about this share from draw to draw.
_NOISE = 0.05


class Quality(NamedTuple):
    """Outputs against held-out target rows. Lower is better, and ``c2st`` is best at 0.5.

    Attributes:
        w2: Exact W_2 (rooted), on at most 1,000 rows of each.
        sw2: SW_2 (rooted), on 1,000 fixed slices.
        c2st: The accuracy of ``c2st``. It and its interval are None where they are not measurable.
        c2st_low: The lower end of its 95% interval.
        c2st_high: The upper end.
        worst_column: The largest of ``column_errors``.
        displacement: The mean of ``|T(x) - x|``. None for rows that were not translated.
    """

    w2: float
    sw2: float
    c2st: float | None
    c2st_low: float | None
    c2st_high: float | None
    worst_column: float
    displacement: float | None

    def worse_than(self, other: "Quality") -> list[str]:
        """The measures in which this is behind ``other``: by any margin in accuracy, or by over 5% in the rest."""
        behind = [
            name for name in ("w2", "sw2", "worst_column") if getattr(self, name) > (1 + _NOISE) * getattr(other, name)
        ]
        both = self.c2st is not None and other.c2st is not None
        return ["c2st", *behind] if both and (self.c2st or 0) > max(0.5, other.c2st or 0) else behind


def column_errors(x: Array, y: Array) -> Tensor:
    """W_1 between each column of ``x`` (n, d) and of ``y`` (m, d), in ``y``'s standard deviations. Shape (d,).

    Where a column of ``y`` is constant, its deviation over both clouds is used.
    """
    x, y = host_double(as_points("x", x)), host_double(as_points("y", y))
    check_clouds(x, y)
    spreads = y.std(0, correction=0)
    spreads = torch.where((y != y[0]).any(0), spreads, torch.cat([x, y]).std(0, correction=0))
    return wasserstein_1d(x.T, y.T, p=1) / spreads.clamp_min(1e-300)


def quality(outputs: Array, target: Array, inputs: Array | None = None) -> Quality:
    """Measure ``outputs`` (n, d) against ``target`` (m, d). ``inputs`` (n, d) are the rows that were translated."""
    outputs, target = as_points("outputs", outputs).cpu(), as_points("target", target).cpu()
    moved = None if inputs is None else (outputs - as_points("inputs", inputs).cpu()).norm(dim=1).mean().item()
    x, y = (sample_rows(rows, _MOST_ROWS, derived_generator("monitor")) for rows in (outputs, target))
    distances = []
    for metric in (
        WassersteinDistance(_W2_ROWS, sync_on_compute=False),
        SlicedWassersteinDistance(sync_on_compute=False),
    ):
        metric.update(x, y)
        distances.append(metric.compute().item())
    value, low, high, _ = c2st(x, y) or (None,) * 4
    return Quality(distances[0], distances[1], value, low, high, column_errors(x, y).max().item(), moved)


def baselines(source: Tensor | None, target: Tensor, inputs: Tensor | None, count: int) -> Mapping[str, Tensor]:
    """What closed forms make of training rows ``source`` (n, d) and ``target`` (m, d).

    Args:
        source: None for a generator.
        target: The training target.
        inputs: The held-out source rows to translate. For a generator, standard normal noise is translated.
        count: The number of rows to generate, and of real ones.

    Returns:
        Rows for "mean_shift", "gaussian_map" and "real_rows", and for a generator "gaussian_mixture" too.
    """
    real = sample_rows(target, count, derived_generator("floor"))
    if source is not None and inputs is not None:
        shift = (host_double(target).mean(0) - host_double(source).mean(0)).to(inputs.dtype).to(inputs.device)
        return {"mean_shift": inputs + shift, "gaussian_map": GaussianMap(source, target)(inputs), "real_rows": real}
    rows = host_double(sample_rows(target, _MIXTURE_ROWS, derived_generator("mixture")))
    noise = torch.randn(count, rows.shape[1], generator=derived_generator("baseline noise"), dtype=torch.float64)
    mean = rows.mean(0)
    made = {
        "mean_shift": noise + mean,
        "gaussian_map": mean + _gaussian_like(rows - mean, count),
        "gaussian_mixture": _mixture(rows, count),
    }
    return {name: cloud.to(target.dtype).to(target.device) for name, cloud in made.items()} | {"real_rows": real}


def _gaussian_like(centred: Tensor, count: int) -> Tensor:
    factor = covariance_factor(centred)
    return torch.randn(count, len(factor), generator=derived_generator("baseline"), dtype=factor.dtype) @ factor


def _mixture(rows: Tensor, count: int) -> Tensor:
    """Up to 20 Gaussians in the leading principal components, and one for the rest."""
    from sklearn.exceptions import ConvergenceWarning  # slow to import
    from sklearn.mixture import GaussianMixture

    units = column_units(rows)
    centred = (rows - rows.mean(0)) / units
    scores, _, axes = principal_scores(centred, _MIXTURE_DIM)
    parts, size = max(1, min(_MIXTURE_PARTS, len(rows) // (4 * scores.shape[1] + 10))), scores.std().item() or 1.0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        mixture = GaussianMixture(parts, max_iter=30, reg_covar=1e-5, random_state=0).fit(scores.numpy() / size)
    drawn = torch.from_numpy(mixture.sample(count)[0])[torch.randperm(count, generator=derived_generator("baseline"))]
    return rows.mean(0) + units * (size * drawn @ axes.T + _gaussian_like(centred - scores @ axes.T, count))

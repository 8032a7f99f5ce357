"""How good a translator's or a generator's outputs are, and what closed forms achieve on the same rows."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sw_lightning._common.checks import Array, as_points, check_clouds
from sw_lightning._common.gaussians import column_units
from sw_lightning._common.numerics import host_double, principal_scores
from sw_lightning._common.random import derived_generator, sample_rows
from sw_lightning.metrics._classifier import CLASSIFIERS, accuracies
from sw_lightning.metrics._distances import SlicedWassersteinDistance, WassersteinDistance
from sw_lightning.transport import GaussianMap, covariance_factor, wasserstein_1d

_MOST_ROWS = 20_000
_W2_ROWS = 1000
_MIXTURE_PARTS = 20
_MIXTURE_DIM = 64
_MIXTURE_ROWS = 10_000
# Distances between samples move by about this share from draw to draw.
_NOISE = 0.05
_IS_BEHIND: dict[str, Callable[[float, float], bool]] = {
    "c2st": lambda ours, theirs: ours > max(0.5, theirs),
    **dict.fromkeys(("w2", "sw2", "worst_column"), lambda ours, theirs: ours > (1 + _NOISE) * theirs),
    "kept": lambda ours, theirs: ours < theirs - _NOISE,
    "apart": lambda ours, theirs: ours > max(0.5, theirs) + _NOISE,
}


class Quality(NamedTuple):
    """One line of a report: outputs against held-out target rows. What was not measured is None.

    Attributes:
        w2: Exact W_2 (rooted), on at most 1,000 rows of each.
        sw2: SW_2 (rooted), on 1,000 fixed slices.
        c2st: The accuracy of the strongest of three classifiers, as ``c2st`` chooses it. It is best at 0.5.
        c2st_low: The lower end of its 95% interval.
        c2st_high: The upper end.
        c2st_components: The accuracy of the trees that see principal components.
        c2st_columns: That of the trees that see the plain columns.
        worst_column: The largest W_1 between a column and the target's, in the target's standard deviations.
        displacement: The mean of ``|T(x) - x|``.
        squared_displacement: The mean of ``|T(x) - x|^2``.
        kept: The fraction of rows that still lie among their own class. Higher is better.
        apart: How often the two sets can be told apart within a class. It is best at 0.5.
        explained: The fraction of the variance that the batches explain. It is best at 0.
        c2st_network: The perceptron's accuracy.
        c2st_rows: The number of rows of each cloud that the classifiers had.
    """

    w2: float | None = None
    sw2: float | None = None
    c2st: float | None = None
    c2st_low: float | None = None
    c2st_high: float | None = None
    c2st_components: float | None = None
    c2st_columns: float | None = None
    worst_column: float | None = None
    displacement: float | None = None
    squared_displacement: float | None = None
    kept: float | None = None
    apart: float | None = None
    explained: float | None = None
    c2st_network: float | None = None
    c2st_rows: int | None = None

    def worse_than(self, other: "Quality") -> list[str]:
        """The measures in which this is behind ``other``: by any margin in C2ST, or by over 5% in the rest."""
        behind = []
        for name, is_behind in _IS_BEHIND.items():
            ours = getattr(self, name)
            theirs = getattr(other, name)
            if ours is not None and theirs is not None and is_behind(ours, theirs):
                behind.append(name)
        return behind


def column_errors(x: Array, y: Array) -> Tensor:
    """W_1 between each column of ``x`` (n, d) and of ``y`` (m, d), in ``y``'s standard deviations. Shape (d,).

    Where a column of ``y`` is constant, its deviation over both clouds is used.
    """
    x = host_double(as_points("x", x))
    y = host_double(as_points("y", y))
    check_clouds(x, y)
    spreads = y.std(0, correction=0)
    spreads = torch.where((y != y[0]).any(0), spreads, torch.cat([x, y]).std(0, correction=0))
    return wasserstein_1d(x.T, y.T, p=1) / spreads.clamp_min(1e-300)


def quality(
    outputs: Array,
    target: Array,
    inputs: Array | None = None,
    *,
    brief: bool = False,
    device: torch.device | None = None,
) -> Quality:
    """Measure ``outputs`` (n, d) against ``target`` (m, d). ``inputs`` (n, d) are the rows that were translated.

    ``brief`` leaves out the trees, which take most of the time. The perceptron runs on ``device``, or the outputs' own.
    """
    outputs = as_points("outputs", outputs)
    device, outputs = device or outputs.device, outputs.cpu()
    target = as_points("target", target).cpu()
    x, y = (sample_rows(rows, _MOST_ROWS, derived_generator("monitor")) for rows in (outputs, target))
    figures: dict[str, Any] = {"worst_column": column_errors(x, y).max().item()}
    metrics = {
        "w2": WassersteinDistance(_W2_ROWS, sync_on_compute=False),
        "sw2": SlicedWassersteinDistance(sync_on_compute=False),
    }
    for name, metric in metrics.items():
        metric.update(x, y)
        figures[name] = metric.compute().item()
    found = accuracies(x, y, ["network"] if brief else CLASSIFIERS, device)
    if (strongest := found.pop("strongest", None)) and not brief:
        figures |= zip(("c2st", "c2st_low", "c2st_high", "c2st_rows"), strongest, strict=True)
    figures |= {f"c2st_{name}": accuracy.value for name, accuracy in found.items()}
    if inputs is not None:
        moves = (outputs - as_points("inputs", inputs).cpu()).double().norm(dim=1)
        figures |= {"displacement": moves.mean().item(), "squared_displacement": moves.square().mean().item()}
    return Quality(**figures)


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
    parts = max(1, min(_MIXTURE_PARTS, len(rows) // (4 * scores.shape[1] + 10)))
    size = scores.std().item() or 1.0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        mixture = GaussianMixture(parts, max_iter=30, reg_covar=1e-5, random_state=0).fit(scores.numpy() / size)
    drawn = torch.from_numpy(mixture.sample(count)[0])[torch.randperm(count, generator=derived_generator("baseline"))]
    return rows.mean(0) + units * (size * drawn @ axes.T + _gaussian_like(centred - scores @ axes.T, count))

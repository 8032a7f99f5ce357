"""The classifier two-sample test (Lopez-Paz and Oquab, 2017)."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from sw_lightning._common.checks import Array, check_clouds, choose
from sw_lightning._common.gaussians import column_units
from sw_lightning._common.modes import in_fast_precision
from sw_lightning._common.names import matched_clouds
from sw_lightning._common.numerics import host_double, principal_scores
from sw_lightning._common.random import derived_generator, sample_rows, seeded

_LEAST_ROWS = 30
_COMPONENTS = 64
_MOST_COLUMNS = 1024
CLASSIFIERS = ("components", "columns", "network")


class Accuracy(NamedTuple):
    """The result of ``c2st``.

    Attributes:
        value: The share of rows that were assigned to the right cloud. 0.5 means that the clouds cannot be told apart.
        low: The lower end of its 95% interval (Wilson's).
        high: The upper end.
        rows: The number of rows of each cloud that were used.
    """

    value: float
    low: float
    high: float
    rows: int

    def __str__(self) -> str:
        return f"{self.value:.1%} ({self.low:.1%} to {self.high:.1%})"


def c2st(x: Array, y: Array, seed: int = 0, *, features: str = "strongest") -> Accuracy | None:
    """How often a classifier tells a row of ``x`` (n, d) from one of ``y`` (m, d), on rows that it did not train on.

    It takes equally many rows of each cloud, at most 10,000. More rows make a better classifier, so compare accuracies
    only at equal sizes. A classifier trains on 60% of the rows, and is scored on the others. With few rows that is
    repeated, on other divisions of them. DataFrames are matched by their columns' names.

    Args:
        x: The first cloud.
        y: The second.
        seed: Chooses the rows and their division.
        features: "components" is boosted trees on the 64 leading principal components of both clouds, those
            components' standardised norm, and the norm of the rest. "columns" is trees on up to 1,024 plain columns,
            which see other faults, such as fractions in counts. "network" is a perceptron on all of those, which runs
            on the clouds' device. "strongest" tries all three. Each half of the scoring rows then chooses the
            classifier for the other half, so that equal clouds still give 50%.

    Returns:
        None if either cloud has under 30 rows, where the accuracy is not measurable.

    Raises:
        ValueError: If the clouds are empty, not finite, or differ in d.
    """
    chosen = choose("features", features, ("strongest", *CLASSIFIERS))
    x, y = matched_clouds(x=x, y=y)[1]
    found = accuracies(x, y, CLASSIFIERS if chosen == "strongest" else [chosen], x.device, seed)
    return found.get("strongest")


def accuracies(
    x: Tensor, y: Tensor, names: Sequence[str], device: torch.device, seed: int = 0, most_rows: int = 10_000
) -> dict[str, Accuracy]:
    """Those of the named classifiers, and of the "strongest". There are none if the rows are too few."""
    check_clouds(x := x.cpu(), y := y.cpu())
    if (rows := min(len(x), len(y), most_rows)) < _LEAST_ROWS:
        return {}
    generator = derived_generator("c2st", seed)
    clouds = [host_double(one[torch.randperm(len(one), generator=generator)[:rows]]) for one in (x, y)]
    # The two clouds take turns, so that every part has equally many rows of each.
    pooled = torch.stack(clouds, dim=1).flatten(0, 1)
    shown = {"columns": sample_rows(pooled.T, _MOST_COLUMNS, generator).T}
    if set(names) != {"columns"}:
        shown["components"] = torch.cat(principal_scores(pooled / column_units(pooled), _COMPONENTS)[:2], dim=1)
        shown["network"] = torch.cat(list(shown.values()), dim=1)
    fifths = torch.arange(2 * rows) // 2 % 5
    is_right: dict[str, list[Tensor]] = {name: [] for name in (*names, "strongest")}
    for first in (0, 2) if rows < 2000 else (0,):
        is_scored = (fifths - first) % 5 < 2
        for name in names:
            training, scored = shown[name][~is_scored], shown[name][is_scored]
            says_y = _by_network(training, scored, device, seed) if name == "network" else _by_trees(training, scored)
            is_right[name].append(says_y == _is_y(len(scored)))
        latest = torch.stack([is_right[name][-1] for name in names])
        is_first = fifths[is_scored] == first
        is_right["strongest"] += [latest[latest[:, ~half].sum(1).argmax(), half] for half in (is_first, ~is_first)]
    return {name: _accuracy(torch.cat(parts), rows) for name, parts in is_right.items()}


def _is_y(count: int) -> Tensor:
    return torch.arange(count) % 2 == 1


def _accuracy(is_right: Tensor, rows: int) -> Accuracy:
    from scipy.stats import binomtest  # slow to import

    low, high = binomtest(int(is_right.sum()), len(is_right)).proportion_ci(method="wilson")
    return Accuracy(is_right.double().mean().item(), float(low), float(high), rows)


def _by_trees(training: Tensor, scored: Tensor, most_values: int = 2**19) -> Tensor:
    from sklearn.ensemble import HistGradientBoostingClassifier  # slow to import

    # Trees take long on wide rows, and what they see there and a network does not shows in a few thousand.
    training = training[: max(2000, most_values // training.shape[1] // 2 * 2)]
    trees = HistGradientBoostingClassifier(
        max_iter=50,
        max_leaf_nodes=15,
        learning_rate=0.15,
        max_bins=63,
        min_samples_leaf=min(20, len(training) // 8),
        early_stopping=False,
        random_state=0,
    )
    return torch.from_numpy(trees.fit(training.numpy(), _is_y(len(training)).numpy()).predict(scored.numpy()))


def _by_network(training: Tensor, scored: Tensor, device: torch.device, seed: int, width: int = 256) -> Tensor:
    """A seventh of the training rows choose among its checkpoints."""
    centre, spread = training.mean(0), training.std(0).clamp_min(1e-300)
    training, scored = (((rows - centre) / spread).clamp(-10, 10).float().to(device) for rows in (training, scored))
    truth = _is_y(len(training)).to(training)[:, None]
    checked = len(training) // 14 * 2
    steps = min(900, max(60, len(training) // 12))
    with seeded("c2st", seed), torch.inference_mode(False), torch.enable_grad():
        layers = nn.Linear(training.shape[1], width), nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 1)
        network = nn.Sequential(*layers).to(training)
        is_fused = device.type in ("cpu", "cuda")
        optimizer = torch.optim.AdamW(network.parameters(), betas=(0.9, 0.99), weight_decay=0.1, fused=is_fused)
        seen = []
        for step, index in enumerate(torch.randint(checked, len(training), (steps, 256)).to(device), 1):
            optimizer.param_groups[0]["lr"] = 3e-3 * min(18 * step / steps, 1, (1 - step / (steps + 1)) / 0.7)
            optimizer.zero_grad()
            with in_fast_precision(device, width):
                loss = binary_cross_entropy_with_logits(network(training[index]), truth[index])
            loss.backward()
            optimizer.step()
            if (steps - step) % (steps // 6) == 0:
                with torch.no_grad(), in_fast_precision(device, width):
                    seen.append((((network(training[:checked]) > 0) == truth[:checked]).sum(), network(scored) > 0))
    return max(reversed(seen), key=lambda both: both[0].item())[1][:, 0].cpu()

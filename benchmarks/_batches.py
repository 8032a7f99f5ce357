"""Tables with batches whose truth is known, and ComBat as a peer."""

import numpy as np
import pandas as pd


def sites(seed: int, count: int = 20, dim: int = 12) -> tuple[pd.DataFrame, np.ndarray]:
    """Sites of unequal sizes and ages, each with its own offsets and gains, and each column's true slope on age."""
    rng = np.random.default_rng(seed)
    slopes, mixing, parts = rng.choice([-1, 1], dim) * rng.uniform(0.03, 0.08, dim), rng.normal(size=(dim, 2)), []
    for site in range(count):
        size, usual = int(rng.integers(25, 400)), rng.uniform(25, 75)
        age = rng.normal(usual, 9, size)
        truth = (
            (age[:, None] - 50) * slopes + rng.normal(size=(size, dim)) + 0.5 * rng.normal(size=(size, 2)) @ mixing.T
        )
        offsets = 1.2 * rng.normal(size=dim) + 0.02 * (usual - 50)  # a site's offset goes with its patients' age
        rows = truth * rng.lognormal(0, 0.2, dim) + offsets
        parts.append(pd.DataFrame(rows).add_prefix("x").assign(batch=f"site {site}", age=age))
    return pd.concat(parts, ignore_index=True), slopes


def clusters(
    seed: int, effect: float, batches: int = 3, rows: int = 900, dim: int = 10, kinds: int = 4
) -> pd.DataFrame:
    """Kinds about 8 standard deviations apart, in unequal shares. Batches are ``effect`` times that far apart."""
    rng = np.random.default_rng(seed)
    centres, parts = 8 * rng.normal(size=(kinds, dim)) / (2 * dim) ** 0.5, []
    for batch in range(batches):
        kind = rng.choice(kinds, rows, p=rng.dirichlet(np.full(kinds, 1.5)))
        shift = 8 * effect * rng.normal(size=dim) / (2 * dim) ** 0.5
        values = (centres[kind] + rng.normal(size=(rows, dim))) * rng.lognormal(0, 0.1, dim) + shift
        parts.append(
            pd.DataFrame(values).add_prefix("x").assign(batch=f"batch {batch}", kind=[f"kind {k}" for k in kind])
        )
    return pd.concat(parts, ignore_index=True)


def combat(rows: np.ndarray, batches: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Parametric empirical Bayes on each batch's offsets and variances (Johnson et al., 2006), with covariates."""
    members = batches[:, None] == np.unique(batches)
    fit = np.linalg.lstsq(np.column_stack([members, known]), rows, rcond=None)[0]
    expected = members.mean(0) @ fit[: members.shape[1]] + known @ fit[members.shape[1] :]
    spread = (rows - np.column_stack([members, known]) @ fit).std(0) + 1e-12
    standard = (rows - expected) / spread
    for own in members.T:
        part, size = standard[own], own.sum()
        means, variances = part.mean(0), part.var(0, ddof=1)
        shape = 2 + variances.mean() ** 2 / variances.var()
        for _ in range(20):
            offsets = (size * means.var() * means + variances * means.mean()) / (size * means.var() + variances)
            scale = part.var(0, ddof=1).mean() * (shape - 1)
            variances = (scale + np.square(part - offsets).sum(0) / 2) / (size / 2 + shape - 1)
        standard[own] = (part - offsets) / np.sqrt(variances)
    return expected + spread * standard

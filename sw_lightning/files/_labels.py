"""Labels as people save them."""

import unicodedata

import numpy as np


def tidy_labels(labels: np.ndarray, count: int) -> np.ndarray:
    """One label for each of ``count`` rows. Text and bytes come back as stripped lower-case text.

    Raises:
        ValueError: If their shape is neither (count,) nor (count, 1).
    """
    if labels.shape not in ((count,), (count, 1)):
        raise ValueError(f"its labels have shape {labels.shape}, but there are {count:,} rows; give one label a row")
    labels = labels.reshape(count)
    if labels.dtype.kind == "S":
        labels = np.char.decode(labels, "utf-8")
    if labels.dtype.kind != "U":
        return labels
    names, codes = np.unique(labels, return_inverse=True)
    return np.array([unicodedata.normalize("NFKC", name).strip().lower() for name in names])[codes]


def plain_labels(labels: np.ndarray) -> np.ndarray:
    """Whole numbers as integers, however they were saved."""
    missing = labels == "" if labels.dtype.kind == "U" else labels != labels
    if missing.any():
        raise ValueError(f"row {missing.argmax()} (counted from 0) has no label; fill it in, or remove the row")
    if labels.dtype.kind == "U" and all(label.lstrip("-").removesuffix(".0").isdecimal() for label in set(labels)):
        labels = labels.astype(float) if np.char.str_len(labels).max() < 16 else labels
    return labels.astype(np.int64) if labels.dtype.kind == "f" and not (labels % 1).any() else labels

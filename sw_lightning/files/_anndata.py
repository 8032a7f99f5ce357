"""AnnData files of single cells."""

import math
from pathlib import Path

import numpy as np

from sw_lightning._paths import first_line, from_extra
from sw_lightning.files._arrays import check_size


def read_anndata(
    path: Path, key: str | None, label: str | None
) -> tuple[np.ndarray, list[str] | None, np.ndarray | None]:
    """A matrix, its columns' names if they are genes, and the column ``label`` of ``obs``."""
    anndata = from_extra("anndata", "anndata", "an .h5ad file")
    try:
        cells = anndata.read_h5ad(path, backed="r")
    except (KeyError, TypeError, OSError) as error:
        raise ValueError(f"it is damaged or is no AnnData file ({first_line(error)}); save it again") from error
    try:
        by_gene = {"X": cells.X, **cells.layers} if "X" in cells.file else dict(cells.layers)
        matrices = {**cells.obsm, **by_gene}
        name = next((name for name in matrices if name.lower() == (key or "X").lower()), None)
        if name is None:
            raise ValueError(
                f"it has no matrix {key or 'X'!r}; choose one of {list(matrices)}, as in {path.name}:X_pca"
            )
        if label is not None and label not in cells.obs:
            raise ValueError(f"it has no column {label!r} in obs; --label takes one of {list(cells.obs)}")
        check_size(4 * math.prod(matrices[name].shape))
        matrix = matrices[name][:]
        dense = matrix.toarray() if hasattr(matrix, "toarray") else np.asarray(matrix)
        labels = None if label is None else cells.obs[label].astype(object).fillna("").to_numpy(str)
        return dense, list(map(str, cells.var_names)) if name in by_gene else None, labels
    finally:
        cells.file.close()

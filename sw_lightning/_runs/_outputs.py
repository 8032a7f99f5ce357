"""Writing a run's files. Each appears whole, and is noted in the run's record."""

import csv
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image
from torch import Tensor

from sw_lightning._common.paths import replacing
from sw_lightning._runs._files import Record
from sw_lightning.files import as_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Outputs:
    folder: Path
    record: Record

    def claim(self, *names: str) -> None:
        """Note files as the run's own before they are written, so that even a killed run can be overwritten."""
        new = [name for name in names if name not in self.record.written]
        for name in new:
            if (self.folder / name).exists():
                raise ValueError(
                    f"{self.folder / name} is in the way, and no run wrote it; move it, or give another --out"
                )
        if new:
            self.record.written += new
            self.record.save(self.folder)

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        self.claim(name)
        with replacing(self.folder / name) as partial:
            yield partial

    def save_text(self, name: str, text: str) -> None:
        with self.writing(name) as partial:
            partial.write_text(text, encoding="utf-8")

    def save_json(self, name: str, content: Mapping[str, object]) -> None:
        self.save_text(name, json.dumps(_finite(content), indent=2, ensure_ascii=False) + "\n")

    def save_array(self, name: str, values: Tensor | np.ndarray) -> None:
        with self.writing(name) as partial:
            np.save(partial, values.numpy(force=True) if isinstance(values, Tensor) else values)

    def save_arrays(self, name: str, **arrays: Any) -> None:
        with self.writing(name) as partial:
            np.savez(partial, **arrays)

    def save_figure(self, name: str, figure: "Figure") -> None:
        with self.writing(name) as partial:
            figure.savefig(partial, dpi=110)

    def save_image(self, name: str, image: Image.Image | Tensor, **settings: Any) -> None:
        with self.writing(name) as partial:
            (Image.fromarray(image.numpy()) if isinstance(image, Tensor) else image).save(partial, **settings)

    def save_table(self, name: str, rows: Iterable[Iterable[object]]) -> None:
        with self.writing(name) as partial, partial.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([as_text(cell) for cell in row] for row in rows)


def _finite(value: object) -> object:
    """JSON has no NaN or infinity."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value

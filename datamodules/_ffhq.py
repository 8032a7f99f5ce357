"""FFHQ latents (Karras et al., 2019, encoded by Pidhorskyi et al., 2020), and synthetic ones in their layout."""

import http.client
import shutil
import urllib.request
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor
from tqdm.auto import tqdm

from sw_lightning._common.checks import choose
from sw_lightning._common.numerics import orthonormalise, unit
from sw_lightning._common.paths import FileName, cache_folder, naming, replacing
from sw_lightning._common.random import derived_generator
from sw_lightning.datamodules._clouds import CloudsDataModule, Split
from sw_lightning.files import read_arrays, read_points, tidy_labels

_ROWS = 14_000
_DIM = 512
_FACTORS = 48


def demo_latents(clustered: bool = False) -> tuple[Tensor, dict[str, np.ndarray]]:
    """Latents with a decaying spectrum, whose "gender" and "age" shift, stretch and bend the leading factors.

    If they are ``clustered``, women's also lie on a ring and in two humps, and the young's in three.
    """
    generator = derived_generator("demo latents")
    factors = torch.randn(_ROWS, _FACTORS, generator=generator)
    female = torch.rand(_ROWS, generator=generator) < 0.5
    age = (70 * torch.rand(_ROWS, generator=generator) ** 1.3).floor()
    sign = 2.0 * female - 1
    youth = torch.exp(-age / 12)
    factors[:, 0] += 0.4 * sign * (factors[:, 1].square() - 1) + 0.4 * sign
    factors[:, 2] = factors[:, 2] * (1 + 0.4 * sign) + 2.5 * youth
    factors[:, 3] = factors[:, 3] * (1 - 0.7 * youth) + 1.5 * youth * factors[:, 0].abs()
    if clustered:
        ring = 1.3 * unit(factors[:, 4:6]) + 0.15 * factors[:, 4:6]
        humps = 0.85 * factors[:, 6].sign() + 0.2 * factors[:, 6]
        factors[female, 4:7] = torch.cat([ring, humps[:, None]], dim=1)[female]
        factors[:, 7] = factors[:, 7].lerp(1.2 * factors[:, 7].round().clamp(-1, 1), 0.85 * (age < 10))
    scales = 6 * torch.arange(1, _FACTORS + 1) ** -0.6
    axes = orthonormalise(torch.randn(_FACTORS, _DIM, generator=generator))
    latents = (factors * scales) @ axes + 0.05 * torch.randn(_ROWS, _DIM, generator=generator)
    return latents, {"gender": np.where(female.numpy(), "female", "male"), "age": age.numpy()}


_TIMEOUT_SECONDS = 60


def download_array(url: str, path: Path) -> None:
    try:
        with replacing(path) as partial:
            with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response, partial.open("wb") as file:
                size = int(response.headers.get("Content-Length", 0)) or None
                with tqdm.wrapattr(response, "read", total=size, desc=path.name) as stream:
                    shutil.copyfileobj(stream, file)
            read_arrays(partial)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise OSError(f"could not download {url} ({error}); try again, or save it by hand as {path}") from error


DEMO_NAME = "built-in demo latents (synthetic, not FFHQ)"
_DRIVE = "https://drive.usercontent.google.com/download?export=download&confirm=t&id="
_DRIVE_IDS = {
    "gender.npy": "1SEdsmQGL3mOok1CPTBEfc_O1750fGRtf",
    "age.npy": "1Vi6NzxCsS23GBNq48E-97Z9UuIuNaxPJ",
    "latents.npy": "1ENhiTRsHtSjIjoRu1xYprcpNd8M9aVu8",
}
_SUBSETS: dict[str, tuple[str, Callable[[np.ndarray], np.ndarray]]] = {
    "male": ("gender", lambda gender: np.isin(gender, ("male", "m"))),
    "female": ("gender", lambda gender: np.isin(gender, ("female", "f"))),
    "adult": ("age", lambda age: age >= 18),
    "child": ("age", lambda age: (age >= 0) & (age < 10)),
}
_KINDS = ("gender", "age")
_TASKS: dict[str, tuple[str | None, str | None]] = {
    "m2f": ("male", "female"),
    "f2m": ("female", "male"),
    "a2c": ("adult", "child"),
    "c2a": ("child", "adult"),
    "generate": (None, None),
}


class FFHQLatentsDataModule(CloudsDataModule):
    """Batches from a folder with ``latents.npy``, ``gender.npy`` and ``age.npy``. The last seventh is held out.

    Rows whose label is unknown are left out. Adults are 18 or older, and children under 10.

    Args:
        data_dir: The folder, which must exist unless ``download`` is set. None uses the files downloaded before, or
            else synthetic demo latents, and says so.
        task: "m2f", "f2m", "a2c" or "c2a" for ``(source, target)`` batches, or "generate" for ``(target,)``.
        download: Fetch the missing files.
        mirror: A URL under which the three files lie, in place of their authors' Google Drive.
        demo: Which synthetic latents: nearly "gaussian" ones, or ones in "clusters" that no linear map can match.
        settings: As for ``CloudsDataModule``.
    """

    def __init__(
        self,
        data_dir: FileName | None = None,
        task: str = "m2f",
        *,
        download: bool = False,
        mirror: str | None = None,
        demo: str = "gaussian",
        **settings: Any,
    ) -> None:
        super().__init__(None, None, **settings)
        self.task = choose("task", task, _TASKS)
        self._demo = choose("demo", demo, ("gaussian", "clusters"))
        self._download = download
        self._mirror = mirror
        self._folder = cache_folder() / "ffhq" if data_dir is None else Path(data_dir).expanduser()
        self._labels: dict[str, np.ndarray] = {}
        self._chosen: dict[str, np.ndarray] = {}
        self.is_demo = not (download or data_dir is not None or (self._folder / "latents.npy").exists())
        self.name = f"{DEMO_NAME if self.is_demo else self._folder}, {self.task}"

    def prepare_data(self) -> None:
        for name, drive_id in _DRIVE_IDS.items():
            if self._download and not (self._folder / name).exists():
                url = f"{self._mirror.rstrip('/')}/{name}" if self._mirror else _DRIVE + drive_id
                download_array(url, self._folder / name)

    def annotations(self, side: str, names: Sequence[str]) -> dict[str, list[str]]:
        """These latents have "gender" and "age"."""
        chosen = self._chosen[side]
        known = [name for name in names if name.lower() in _KINDS]
        return {name: _as_text(self._labels_of(name.lower(), len(chosen))[chosen]) for name in known}

    def _load(self) -> tuple[Split | None, Split]:
        if self.is_demo:
            rank_zero_info(f"No data was given or downloaded: using {DEMO_NAME}.")
            latents, self._labels = demo_latents(clustered=self._demo == "clusters")
        elif not self._folder.is_dir():
            raise FileNotFoundError(f"the data folder {self._folder} does not exist; check the path, or download to it")
        else:
            latents = read_points(self._folder / "latents.npy")
        source, target = _TASKS[self.task]
        return self._subset(latents, source, "source") if source else None, self._subset(latents, target, "target")

    def _subset(self, latents: Tensor, subset: str | None, side: str) -> Split:
        chosen = np.ones(len(latents), bool)
        if subset is not None:
            kind, belongs = _SUBSETS[subset]
            chosen = belongs(self._labels_of(kind, len(latents)))
        self._chosen[side] = chosen
        is_held_out = torch.arange(len(latents)) >= len(latents) - round(self.held_out * len(latents))
        self.held_out_rows[side] = (is_held_out & torch.from_numpy(chosen)).nonzero()[:, 0]
        split = Split.by_mask(latents[chosen], is_held_out[chosen])
        if min(len(split.train), len(split.held_out)) < 2:
            raise ValueError(
                f"{self._folder} has {len(split.train)} training and {len(split.held_out)} held-out rows of "
                f"{subset or 'any kind'}, and 2 of each are needed; check the labels, or shuffle sorted rows"
            )
        return split

    def _labels_of(self, kind: str, count: int) -> np.ndarray:
        if kind in self._labels:
            return self._labels[kind]
        path = self._folder / f"{kind}.npy"
        with naming(path):
            labels = tidy_labels(read_arrays(path)["data"], count)
            if kind == "age":
                return (np.where(labels == "", "-1", labels) if labels.dtype.kind == "U" else labels).astype(float)
            if labels.dtype.kind != "U":
                raise ValueError(f"it holds {labels.dtype} codes; save the words 'male' and 'female', or '' if unknown")
            return labels


def _as_text(labels: np.ndarray) -> list[str]:
    """An unknown label is a missing value."""
    if labels.dtype.kind != "U":
        return ["" if age < 0 else str(age) for age in labels.tolist()]
    return np.select([_SUBSETS[name][1](labels) for name in ("male", "female")], ["male", "female"], "").tolist()

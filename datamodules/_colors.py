"""The colours of two photographs, as weighted clouds."""

from importlib.resources import files

import numpy as np
from torch import Tensor

from sw_lightning._common.checks import check_count
from sw_lightning._common.paths import FileName
from sw_lightning.color import Look
from sw_lightning.datamodules._flows import FlowDataModule
from sw_lightning.files import Photo, read_photo

_MOST_COLORS = 20_000
_COUNTED_PIXELS = 250_000
_FITTED_COLORS = 30_000


class ColorCloudDataModule(FlowDataModule):
    """Two pictures' colours on the 0 to 255 scale, each weighted by its pixels' count and opacity.

    Args:
        source: The picture to recolour. None for both pictures uses scikit-learn's two sample photographs.
        target: The picture whose colours it should take.
        colors: Quantise each picture to at most this many colours by k-means. None keeps every distinct colour.
        equal_weights: Give all colours the same weight, as the paper does.
        seed: Chooses the clusters.

    Attributes:
        source_photo: The source picture.
        target_photo: The target picture. For the rest, see ``FlowDataModule``.
    """

    def __init__(
        self,
        source: FileName | None = None,
        target: FileName | None = None,
        *,
        colors: int | None = 1000,
        equal_weights: bool = False,
        seed: int = 0,
    ) -> None:
        if colors is not None:
            check_count("colors", colors)
            if colors > _MOST_COLORS:
                raise ValueError(f"colors={colors} is past the limit of {_MOST_COLORS:,}; lower it, or do not quantise")
        name = f"{source} to {target}"
        if source is None and target is None:
            source, target = (str(files("sklearn.datasets.images") / f"{sample}.jpg") for sample in ("china", "flower"))
            name = "scikit-learn's sample photographs, china to flower"
        if source is None or target is None:
            raise ValueError(
                f"the {'source' if source is None else 'target'} picture is missing; give both, or neither"
            )
        self.source_photo = read_photo(source)
        self.target_photo = read_photo(target)
        start, start_counts = _palette(self.source_photo, source, colors, seed)
        end, end_counts = _palette(self.target_photo, target, colors, seed)
        super().__init__(start, end, *(() if equal_weights else (start_counts, end_counts)))
        self.name = name
        self._quantising = (colors, seed)
        self._source_palette = (start, start_counts)
        self._target_palette = (end, end_counts)

    def palettes(self, photo: Photo) -> FlowDataModule:
        """Any picture's colours beside the target's, quantised alike and weighted by their pixels, to be measured."""
        own = self._source_palette if photo is self.source_photo else _palette(photo, "it", *self._quantising)
        return FlowDataModule(own[0], self._target_palette[0], own[1], self._target_palette[1])

    def recolor(self, particles: Tensor, strength: float = 1.0, smoothing: float = 12.0) -> Photo:
        """The source picture at full resolution, with each pixel moved as the colours near its own were.

        Args:
            particles: Where the colours of ``source`` have flowed to, shape (n, 3).
            strength: The share of the move that is made, from 0 to 1.
            smoothing: The width, in levels, over which neighbouring colours share their moves.
        """
        return Look.fit(self.source, particles, self.source_weights, smoothing)(self.source_photo, strength)


def _palette(photo: Photo, name: FileName, most: int | None, seed: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    pixels = photo.rgb.reshape(-1, 3)
    opacity = None if photo.alpha is None else photo.alpha.ravel()
    if opacity is not None:
        pixels, opacity = pixels[opacity > 0], opacity[opacity > 0]
    if not len(pixels):
        raise ValueError(f"{name} is wholly transparent, so it has no colours; use another picture")
    # One pixel of each run in turn gives the palette of a large picture.
    run = 1 if most is None else -(-len(pixels) // _COUNTED_PIXELS) if len(pixels) > 2 * _COUNTED_PIXELS else 1
    index = np.arange(0, len(pixels) - run + 1, run) + rng.integers(run, size=len(pixels) // run)
    codes, places = np.unique(pixels[index] @ np.array([65536, 256, 1], np.int32), return_inverse=True)
    counts = run * np.bincount(places, None if opacity is None else opacity[index] / 255).astype(float)
    colours = np.stack([codes >> 16, codes >> 8 & 255, codes & 255], axis=1).astype(float)
    return (colours, counts) if most is None or len(colours) <= most else _clustered(colours, counts, most, rng)


def _clustered(
    colours: np.ndarray, counts: np.ndarray, most: int, rng: np.random.Generator, rounds: int = 4
) -> tuple[np.ndarray, np.ndarray]:
    """Lloyd's rounds. In three dimensions a tree finds the nearest centres far sooner than a matrix of distances."""
    from scipy.spatial import KDTree  # slow to import

    # Drawing by the root of the count starts some clusters at rare colours too.
    chances = np.sqrt(counts)
    size = min(len(colours), max(_FITTED_COLORS, most))
    fitted = rng.choice(len(colours), size, replace=False, p=chances / chances.sum())
    centres = colours[fitted[:most]]
    for rows, weights in [(colours[fitted], chances[fitted])] * rounds + [(colours, counts)]:
        nearest = KDTree(centres).query(rows)[1]
        masses = np.bincount(nearest, weights, most)[:, None]
        sums = np.stack([np.bincount(nearest, weights * channel, most) for channel in rows.T], axis=1)
        centres = np.divide(sums, masses, out=centres, where=masses > 0)
    return centres.round(2), masses[:, 0]  # rounded, so that every rank has the same ones

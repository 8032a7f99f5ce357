"""All that a translator's or a generator's ``preset`` decides, as one value."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import nn

from sw_lightning._common.batch import Batch
from sw_lightning._common.checks import check_positive
from sw_lightning.fitting._penalties import Penalty
from sw_lightning.fitting._stopping import Stopping
from sw_lightning.fitting._teaching import Teaching
from sw_lightning.slicers import Slicer
from sw_lightning.stages import Step


def _eight(dim: int) -> int:
    return 8


class Adam(NamedTuple):
    """A method's settings for Adam: its ``rate``, which is warmed up and decayed, and its ``betas``."""

    rate: float
    betas: tuple[float, float]


@dataclass(frozen=True, kw_only=True)
class Method:
    """How a translator or a generator is built and trained. Make your own from a preset, with ``dataclasses.replace``.

    Rows pass through the steps ``before``, then the network in its ``coordinates``, and then the steps ``after``.

    Attributes:
        name: What runs and checkpoints call it.
        before: Steps to fit before training: ``Stage`` classes, or functions from a ``Problem`` to an operation.
        coordinates: Fits the network's start, and the view that the loss has, to a ``Batch``. None leaves rows as they
            are, in any shape.
        start_name: What the report calls that start, if it is a map of its own.
        components: The most principal components that a flow moves.
        passes: A flow's passes through its network, for each row.
        network: Builds the network from its widths, inputs first.
        hidden: The hidden widths, or a function that gives them for rows of d columns.
        teaching: How the network is taught before SW trains it. None starts SW from the untrained network.
        features: How many of a taught flow's hidden features the loss sees beside the rows. There are at most four for
            each coordinate, since further ones are nearly constant, and would make training stiff.
        feature_time: The time on the flow's clock at which they are taken.
        stand_in: Steps that are fitted in the network's place. They replace it, unless it is ahead by the ``margin``.
        margin: A fraction of the stand-in's validation score.
        hope: The most by which SW training is expected to divide the taught network's score.
        after: Like ``before``, for steps that are fitted after training.
        spares_columns: Leave a column as it is if the clouds differ neither in it nor in its relation to the others.
        noise_dim: Gives a generator's dimension of noise for rows of d columns.
        penalty: What training descends beside the loss, or None.
        slicer: The slicer's name.
        slicer_options: By slicer's name, defaults for its options that replace its own.
        num_slices: L.
        momentum: SGD's.
        rate: SGD's base rate, which ``ESSFCallback`` multiplies. None takes it from the measured curvature.
        adam: Train with Adam instead.
        sharpens: Whether the network's curvature grows as it learns, so that the automatic rate must measure it again.
        least_rows: Under a plain Trainer, how many rows to read before training, if not a whole pass.
        full_rows: With fewer rows, the estimators and the commands spend less effort in proportion.
        gpu_effort: The default effort on one GPU.
        growth: What ``with_effort`` has multiplied the widths by.
        batch_size: The global batch that the estimators and the commands use.
        steps: The most updates that they make.
        validation: The share of the training rows that is set aside. With 0 it is a tenth if there is a ``patience``.
        stopping: How validation rows choose the weights.
        with_features: Other values for any of these fields, for a slicer that has features.
        with_own_network: The same, for a network of the user's. None refuses one.
    """

    name: str
    before: Sequence[Step] = ()
    coordinates: Callable[[Any, Batch], object] | None
    start_name: str | None = None
    components: int = 64
    passes: int = 6
    network: Callable[[Sequence[int]], nn.Module]
    hidden: Sequence[int] | Callable[[int], Sequence[int]]
    teaching: Teaching | None = None
    features: int = 0
    feature_time: float = 0.85
    stand_in: Sequence[Step] = ()
    margin: float = 0.1
    hope: float = 3.0
    after: Sequence[Step] = ()
    spares_columns: bool = False
    noise_dim: Callable[[int], int] = _eight
    penalty: Penalty | None = None
    slicer: str = "sw"
    slicer_options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    num_slices: int = 50
    momentum: float = 0.0
    rate: float | None = None
    adam: Adam | None = None
    sharpens: bool = True
    least_rows: int | None = None
    full_rows: int = 1
    gpu_effort: float = 1
    growth: float = 1.0
    batch_size: int
    steps: int
    validation: float = 0.1
    stopping: Stopping = field(default_factory=Stopping)
    with_features: Mapping[str, Any] = field(default_factory=dict)
    with_own_network: Mapping[str, Any] | None = field(default_factory=dict)

    def for_slicer(self, slicer: Slicer) -> "Method":
        """This method, with the values of ``with_features`` if that slicer has features."""
        return replace(self, **self.with_features) if slicer.has_features else self

    def for_own_network(self) -> "Method":
        """This method, with the values of ``with_own_network``."""
        if self.with_own_network is None:
            raise ValueError(f"preset={self.name!r} trains a network of its own; leave out network=, or use 'standard'")
        return replace(self, **self.with_own_network)

    def default_effort(self, accelerator: str, devices: int = 1) -> float:
        """1 on CPUs. On GPUs it is ``gpu_effort``, times the root of their number."""
        return 1 if accelerator == "cpu" or self.gpu_effort == 1 else round(self.gpu_effort * devices**0.5)

    def with_effort(self, effort: float, rows: float = math.inf) -> "Method":
        """This method with about ``effort`` times the arithmetic, for that many rows in the smaller cloud.

        The number of steps stays, so that GPUs are filled. Most goes to the batches, since a much wider network learns
        its rows by heart. A better flow has sharper paths, so its SW steps get more passes on top of that.
        """
        check_positive("effort", effort)
        root, shrinking = effort ** (1 / 3), min(1.0, rows / self.full_rows) ** (1 / 3)
        teaching = self.teaching and replace(
            self.teaching,
            batch_size=_grown(self.teaching.batch_size, root**2),
            block=min(8192, _grown(self.teaching.block, root)),
            pairs=_grown(self.teaching.pairs, root**2),
        )
        return replace(
            self,
            growth=self.growth * root**0.5 * shrinking,
            batch_size=_grown(self.batch_size, root**2 * shrinking),
            passes=max(2, round(self.passes * root)),
            teaching=teaching,
        )

    def hidden_widths(self, dim: int) -> Sequence[int]:
        return [_grown(width, self.growth) for width in (self.hidden(dim) if callable(self.hidden) else self.hidden)]


def _grown(size: int, growth: float) -> int:
    """Matrix units work best on multiples of 32."""
    return size if growth == 1 else max(min(size, 64), 32 * round(size * growth / 32))

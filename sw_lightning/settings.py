"""The estimators' arguments, which are also their commands' flags. Nothing here imports torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sw_lightning._common.settings import ColumnChoice, flag

if TYPE_CHECKING:
    from sw_lightning.modules import Method
    from sw_lightning.slicers import Slicer

__all__ = ["HarmonizerSettings", "NetworkSettings", "SynthesizerSettings", "TranslatorSettings"]

_KEEP = "columns in which matched rows are alike; never predict one of them from the result"
_HELD_OUT = "the fraction of the rows that only the report sees"


@dataclass(kw_only=True, eq=False, repr=False)
class Seeded:
    seed: int = flag(0, "chooses everything that is random, apart from the held-out rows")


@dataclass(kw_only=True, eq=False, repr=False)
class OnDevice(Seeded):
    accelerator: str = flag("auto", "auto, which prefers a GPU, or cpu, gpu, cuda or mps")


@dataclass(kw_only=True, eq=False, repr=False)
class TrainerSettings(OnDevice):
    steps: int | None = flag(None, "the most updates")
    devices: int | Sequence[int] = flag(
        1, "GPUs on each node, -1 for all, or a list of them as [0,2]; with no GPU, CPU processes", type=int | list[int]
    )
    num_nodes: int = flag(1, "machines, under torchrun or SLURM")

    @property
    def ranks(self) -> int:
        """The number of processes. -1 devices count as one, until they have been looked up."""
        return (len(self.devices) if isinstance(self.devices, Sequence) else abs(self.devices)) * self.num_nodes


@dataclass(kw_only=True, eq=False, repr=False)
class RateSettings(TrainerSettings):
    lr: float | str = flag("auto", "the learning rate: auto, or a number")
    optimizer: str | None = flag(None, "sgd, adam or adamw; by default SGD, or Adam where a preset needs it")
    momentum: float | None = flag(None, "from 0 to below 1; for Adam, its first beta")


@dataclass(kw_only=True, eq=False, repr=False)
class LossSettings(RateSettings):
    slicer: "str | Slicer | None" = flag(
        None, "a slicer's name, such as sw, learned or maxsw, or your own as module:Class", type=str | None
    )
    slicer_options: Mapping[str, Any] | None = flag(
        None, "its arguments, as in '{kappa: 10}'", type=dict[str, Any] | None
    )
    num_slices: int | None = flag(None, "directions for each update: 50, or the preset's")
    p: float = flag(2.0, "the cost's order")
    root: bool = flag(False, "descend SW_p, not SW_p^p")
    no_essf: bool = flag(False, "make a given learning rate the raw one, not a base rate")


@dataclass(kw_only=True, eq=False, repr=False)
class NetworkSettings(LossSettings, ColumnChoice):
    """The arguments that ``Translator`` and ``Synthesizer`` share, beside those of ``ColumnChoice``.

    Attributes:
        preset: A preset's name, or a ``Method`` of your own.
        slicer: A ``Slicer`` or its name. None takes the preset's, as it does for the sizes below.
        slicer_options: Arguments for a slicer given by name.
        num_slices: Directions for each update.
        p: The cost's order.
        root: Descend SW_p, and not SW_p^p.
        no_essf: Train without ``ESSFCallback``, so that a given ``lr`` is the raw learning rate.
        effort: About that many times the arithmetic, spent on width and batch. None is 1 on CPUs, and more on GPUs.
        steps: The network's updates.
        batch_size: The global batch, over all devices.
        hidden: The network's hidden widths.
        lr: "auto", or a base rate.
        optimizer: "sgd", "adam" or "adamw".
        momentum: From 0 to below 1. For Adam, its first beta.
        patience: Stop after this many validations with no gain.
        eval_every: Steps between evaluations and checkpoints.
        held_out: The fraction of each cloud that only the report sees.
        devices: GPUs, or CPU processes if there is none. Your script is not run again, so a notebook works too.
        num_nodes: Machines, under torchrun or SLURM.
        accelerator: "auto", "cpu" or "cuda".
        seed: Chooses everything that is random, apart from the held-out rows.
        progress: Show progress bars.
    """

    preset: "str | Method" = flag(
        "auto",
        "chain, the default, keeps the stages that help; standard adds a network to the Gaussian map; "
        "optimal moves rows least; small and paper are the paper's method",
        type=str,
    )
    effort: float | None = flag(None, "multiplies the arithmetic, for a better map: 1 on CPUs, and more on GPUs")
    batch_size: int | None = flag(None, "the global batch, over all devices")
    hidden: Sequence[int] | None = flag(None, "the network's hidden widths", type=int, nargs="+")
    patience: int | None = flag(None, "stop after this many validations with no gain")
    eval_every: int | None = flag(None, "steps between evaluations and checkpoints")
    held_out: float = flag(1 / 7, _HELD_OUT)
    progress: bool = True


@dataclass(kw_only=True, eq=False, repr=False)
class TranslatorSettings(NetworkSettings):
    """The arguments of ``Translator``, beside those of ``NetworkSettings``.

    Attributes:
        shares: "free" lets groups of rows have different proportions in the two clouds, with no labels.
        keep: Columns of categories or numbers. Rows are matched only with rows alike in them. They may have
            missing values, and ``transform`` uses them where new rows have them.
    """

    shares: str = flag("equal", "equal, or free, which lets groups have different proportions in the two sets")
    keep: Sequence[str] | None = flag(None, _KEEP, nargs="+")


@dataclass(kw_only=True, eq=False, repr=False)
class SynthesizerSettings(NetworkSettings):
    """The arguments of ``Synthesizer``, beside those of ``NetworkSettings``.

    Attributes:
        noise_dim: The dimension of the noise. None takes the preset's.
        samples: The rows of ``samples.npy`` in a saved run.
    """

    noise_dim: int | None = flag(None, "the dimension of the noise; by default the preset's")
    samples: int = flag(2000, "the rows of samples.npy")


@dataclass(kw_only=True, eq=False, repr=False)
class HarmonizerSettings(Seeded, ColumnChoice):
    """The arguments of ``Harmonizer``, beside those of ``ColumnChoice``.

    Attributes:
        batch: The column that names each row's batch. For an AnnData it is one of ``obs``.
        keep: Columns of categories or numbers. Rows are matched only with rows alike in them, so their effects stay.
        reference: The batch that stays as it is. None moves all to a common centre.
        label: A column of classes that the fit never sees. The report says how many rows kept theirs.
        key: An AnnData's matrix. None takes "X_pca" if there is one, and else "X". Results go to ``obsm[key + "_sw"]``.
        held_out: The fraction of each batch of 30 rows or more that only the report sees. With 0 there is no report.
        seed: Chooses everything that is random, apart from the held-out rows.
        progress: Show a progress bar.
    """

    batch: str | None = flag(None, "the column that names each row's batch")
    keep: Sequence[str] | None = flag(None, _KEEP, nargs="+")
    reference: object = flag(None, "the batch that stays; by default all move to a centre", type=str | None)
    held_out: float = flag(1 / 7, _HELD_OUT)
    key: str | None = None
    progress: bool = True

"""The residual translator."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from sw_lightning._common.checks import Array, choose
from sw_lightning.files import Schema
from sw_lightning.modules._methods import TRANSLATOR_PRESETS, Method
from sw_lightning.modules._network import NetworkModule, named
from sw_lightning.modules._optimizers import LRSchedulerCallable, OptimizerCallable
from sw_lightning.slicers import Slicer
from sw_lightning.stages import Batch, KeptStage, SharesStage


class ResidualTranslator(NetworkModule):
    """Learns a map T so that translated source rows match the target in SW_p^p.

    A batch is a ``Batch``, or a dict with its fields as keys. A tuple ``(source, target)`` of shapes (n, d) and (m, d)
    will do, and may go on with their weights.

    Args:
        dim: d.
        hidden: The default network's hidden widths. None takes the preset's.
        preset: "chain" keeps those of several stages that help on validation rows, with a network in the leading
            components among them. "standard" adds a network on all columns to the Gaussian map. "optimal" adds the
            gradient of a potential, which moves rows least. None is the paper's ``T(z) = z + f(z)``, with batch norm
            and two layers of 1,024. It may also be a ``Method`` of your own.
        network: Your own f. With no preset it is used as it is.
        patience: Stop after this many validations, 100 steps apart, without a gain.
        shares: "free" lets groups of rows have different shares in the two clouds. "equal" matches the whole clouds.
        keep: Columns in which matched rows must be alike, as ``Schema.kept`` has them. Batches then need contexts.

    The other arguments are as for ``SWModule``. Where they are None, they take the values of the preset's ``Method``.

    Attributes:
        method: The ``Method`` in use.
        schema: The columns that it was trained on, as a ``Schema``.

    Raises:
        ValueError: If a batch has another form or width, or is not finite.
    """

    presets = TRANSLATOR_PRESETS

    def __init__(
        self,
        dim: int = 512,
        hidden: Sequence[int] | None = None,
        *,
        preset: str | Method | None = None,
        network: nn.Module | None = None,
        slicer: str | Slicer | None = None,
        slicer_options: Mapping[str, Any] | None = None,
        num_slices: int | None = None,
        p: float = 2,
        root: bool = False,
        lr: float | str = "auto",
        schedule: bool | None = None,
        momentum: float | None = None,
        optimizer: OptimizerCallable | None = None,
        scheduler: LRSchedulerCallable | None = None,
        patience: int | None = None,
        shares: str = "equal",
        keep: Mapping[str, Sequence[str] | None] | None = None,
        seed: int | None = None,
        on_divergence: str = "back_off",
    ) -> None:
        schema = Schema(dim, kept={name: None if own is None else list(own) for name, own in (keep or {}).items()})
        free = choose("shares", shares, ("equal", "free")) == "free"
        super().__init__(
            dim,
            hidden,
            dim,
            preset,
            network,
            patience,
            [KeptStage(schema.levels, free)] if keep else [SharesStage()] if free else [],
            slicer=slicer,
            slicer_options=slicer_options,
            num_slices=num_slices,
            p=p,
            root=root,
            lr=lr,
            schedule=schedule,
            momentum=momentum,
            optimizer=optimizer,
            scheduler=scheduler,
            seed=seed,
            on_divergence=on_divergence,
        )
        self.schema = schema
        self._keep_settings(shares=shares, keep=schema.kept or None)

    def forward(self, source: Tensor, context: Tensor | None = None) -> Tensor:
        """T of rows (n, d). ``context`` (n, k) holds their kept columns, if those are known."""
        return super().forward(source, context)

    def predict(self, source: Array, context: Tensor | None = None) -> Tensor:
        """Translate rows of shape (n, d), in eval mode and without gradients.

        A DataFrame's columns are found by the names in ``schema``, and the result has them in that order. Its
        kept columns are used if it has them. For other rows, ``context`` may give those. A gap stays a gap, as NaN.
        """
        context, source = self.schema.context(source) if context is None else context, self.schema.rows(source)
        moved = self.schema.across_gaps(self._rows("source", source), lambda rows: self._evaluated(rows, context))
        return moved.reshape(source.shape).to(source.device)

    def predict_step(self, batch: Any, batch_idx: int = 0) -> Tensor:
        if isinstance(batch, Mapping):
            return self.predict(named(batch, "source"))
        return self.predict(batch[0] if isinstance(batch, list | tuple) else batch)

    def _given(self, batch: Any) -> Batch:
        if isinstance(batch, Mapping):
            optional = {name: batch.get(name) for name in Batch._fields[2:]}
            return Batch(named(batch, "source"), named(batch, "target"), **optional)
        if not (isinstance(batch, Batch) or (isinstance(batch, list | tuple) and len(batch) in (2, 4))):
            raise ValueError("a batch must be (source, target), or (source, target, source_weights, target_weights)")
        return Batch(*batch)

"""The residual translator."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from sw_lightning._common.checks import Array, choose
from sw_lightning._common.names import ordered_rows
from sw_lightning.modules._fitting import first_part
from sw_lightning.modules._methods import TRANSLATOR_PRESETS
from sw_lightning.modules._network import NetworkModule, named
from sw_lightning.stages import Batch, CovariateStage, SharesStage


class ResidualTranslator(NetworkModule):
    """Learns a map T so that translated source rows match the target in SW_p^p.

    A batch is a ``Batch``, or a dict with its fields as keys. A tuple ``(source, target)`` of shapes (n, d) and (m, d)
    will do, and may go on with their weights. Two loaders may each give ``(rows, labels)``, whose labels are ignored.

    Args:
        dim: d.
        hidden: The default network's hidden widths. None takes the preset's.
        network: Your own f. With no preset it is used as it is.
        shares: "free" lets groups of rows have different shares in the two clouds. "equal" matches the whole clouds.
        keep: Covariates, in which matched rows must be alike: each one's classes, or None for a number. Batches then
            need contexts.

    ``preset="chain"`` keeps those of several stages that help on validation rows, with a network in the leading
    components among them. "standard" adds a network on all columns to the Gaussian map. "optimal" adds the gradient of
    a potential, which moves rows least. None is the paper's ``T(z) = z + f(z)``, with batch norm and two layers of
    1,024. It may also be a ``Method`` of your own. ``patience`` stops training after that many validations, 100 steps
    apart, without a gain.

    The other arguments are as for ``SWModule``. Where they are None, they take the values of the preset's ``Method``.

    Attributes:
        method: The ``Method`` in use.
        columns: The names of the columns that it was trained on, or None.

    Raises:
        ValueError: If a batch has another form or width, or is not finite.
    """

    presets = TRANSLATOR_PRESETS

    def __init__(
        self,
        dim: int = 512,
        hidden: Sequence[int] | None = None,
        *,
        network: nn.Module | None = None,
        shares: str = "equal",
        keep: Mapping[str, Sequence[str] | None] | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(dim, hidden, network=network, **settings)
        is_free = choose("shares", shares, ("equal", "free")) == "free"
        if keep:
            levels = [len(classes or ()) for classes in keep.values()]
            self._build(dim, network, [partial(CovariateStage, levels, is_free)])
        else:
            self._build(dim, network, [SharesStage] if is_free else [])
        self._keep_settings(shares=shares, keep=dict(keep) if keep else None)

    def forward(self, source: Tensor, context: Tensor | None = None) -> Tensor:
        """T of rows (n, d). ``context`` (n, k) holds their kept columns, if those are known."""
        return super().forward(source, context)

    def predict(self, source: Array, context: Tensor | None = None) -> Tensor:
        """Translate rows of shape (n, d), in eval mode and without gradients.

        A DataFrame's columns are found by the names in ``columns``, and the result has them in that order.
        ``context`` (n, k) holds the rows' covariates. Without it they are predicted from the rows.
        """
        source = ordered_rows(source, self.columns)
        return self._evaluated(self._rows("source", source), context).reshape(source.shape).to(source.device)

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        if isinstance(batch, Mapping):
            return self.predict(first_part(named(batch, "source")))
        return self.predict(batch[0] if isinstance(batch, list | tuple) else batch)

    def _given(self, batch: Any) -> Batch:
        if isinstance(batch, Mapping):
            optional = {name: batch.get(name) for name in Batch._fields[2:]}
            return Batch(first_part(named(batch, "source")), first_part(named(batch, "target")), **optional)
        if not (isinstance(batch, Batch) or (isinstance(batch, list | tuple) and len(batch) in (2, 4))):
            raise ValueError("a batch must be (source, target), or (source, target, source_weights, target_weights)")
        return Batch(first_part(batch[0]), first_part(batch[1]), *batch[2:])

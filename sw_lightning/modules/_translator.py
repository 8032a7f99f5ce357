"""The residual translator."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn

from sw_lightning._common.batch import Batch
from sw_lightning._common.checks import Array, choose
from sw_lightning.fitting import TRANSLATOR_PRESETS
from sw_lightning.maps import Translation
from sw_lightning.modules._network import NetworkModule, named


class ResidualTranslator(NetworkModule):
    """Learns a map T so that translated source rows match the target in SW_p^p.

    A batch is a ``Batch``, or a dict with its fields as keys. A tuple ``(source, target)`` of shapes (n, d) and (m, d)
    will do, and may go on with their weights. Two loaders may each give ``(rows, labels)``.

    Args:
        dim: d.
        hidden: The default network's hidden widths. None takes the preset's.
        network: Your own f. With no preset it is used as it is.
        num_classes: Send each row to the target's rows of its own class. Labels are whole numbers from 0, and your own
            network is called as ``network(rows, labels)``. Without it, labels are ignored.
        effort: About that many times the arithmetic, spent on larger batches and a wider network. None is 1 on CPUs,
            and more on GPUs. The SW steps take their batches from your loader, whatever the effort.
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
        map: The model, as ``load`` would return it.

    Raises:
        ValueError: If a batch has another form or width, or is not finite.
    """

    presets = TRANSLATOR_PRESETS
    map: Translation
    _has_spoken_of_labels = False

    def __init__(
        self,
        dim: int = 512,
        hidden: Sequence[int] | None = None,
        *,
        network: nn.Module | None = None,
        num_classes: int | None = None,
        effort: float | None = None,
        shares: str = "equal",
        keep: Mapping[str, Sequence[str] | None] | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(dim, hidden, network=network, num_classes=num_classes, effort=effort, **settings)
        is_free = choose("shares", shares, ("equal", "free")) == "free"
        if keep and self.num_classes:
            raise ValueError(
                "num_classes and keep both say what a row's context holds; make the class a column of keep"
            )
        levels = [self.num_classes] if self.num_classes else [len(classes or ()) for classes in (keep or {}).values()]
        model = Translation(dim if self._method.coordinates else None, self.num_classes)
        self._build(model, network, levels, is_free)
        self._keep_settings(shares=shares, keep=dict(keep) if keep else None)

    def predict(self, source: Array, context: Array | None = None) -> Tensor:
        """Translate rows (n, d), with their labels (n,) or kept columns (n, k). See ``Translation.predict``."""
        return self.map.predict(source, context)

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        if isinstance(batch, Batch):
            return self.predict(batch.source, batch.source_context)
        if isinstance(batch, Mapping):
            rows, labels = self._labelled(named(batch, "source"))
            return self.predict(rows, batch.get("source_context", labels))
        if self.num_classes and isinstance(batch[0], Tensor):
            return self.predict(*self._labelled(batch))
        return self.predict(*self._labelled(batch[0] if isinstance(batch, list | tuple) else batch))

    def _given(self, batch: Any) -> Batch:
        if isinstance(batch, Mapping):
            batch = Batch(named(batch, "source"), named(batch, "target"), *map(batch.get, Batch._fields[2:]))
        elif not (isinstance(batch, Batch) or (isinstance(batch, list | tuple) and len(batch) in (2, 4))):
            raise ValueError("a batch must be (source, target), or (source, target, source_weights, target_weights)")
        given = Batch(*batch)
        (source, ours), (target, theirs) = map(self._labelled, given[:2])
        contexts = (
            labels if context is None else context for labels, context in zip((ours, theirs), given[4:], strict=True)
        )
        return Batch(source, target, *given[2:4], *(contexts if self.learner.levels else ()))

    def _labelled(self, part: Any) -> tuple[Any, Any]:
        """The rows of what may be ``(rows,)`` or ``(rows, labels)``, and its labels if they are wanted."""
        if not (isinstance(part, list | tuple) and isinstance(part[0], Tensor) and part[0].ndim > 1):
            return part, None
        if len(part) > 1 and not (self.learner.levels or self._has_spoken_of_labels):
            self._has_spoken_of_labels = True
            rank_zero_info("The batches' labels are ignored. To keep each row in its class, give num_classes=.")
        return part[0], part[1] if len(part) > 1 and self.learner.levels else None

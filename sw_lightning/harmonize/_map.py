"""One chain for each batch, which brings it to a common centre."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sw_lightning._common.gaussians import column_units
from sw_lightning._common.numerics import clipped, full_precision
from sw_lightning._common.random import derived_generator, sample_rows, seeded
from sw_lightning.formats import CHECKPOINT_KEY, FORMAT
from sw_lightning.harmonize._in_place import is_in_place
from sw_lightning.harmonize._stand_ins import stand_ins
from sw_lightning.stages import (
    LEAST_STRETCHED_ROWS,
    Batch,
    Chain,
    CovariateStage,
    GaussianStage,
    SlicedStage,
    take_saved_shapes,
)
from sw_lightning.tables import Encoded, Imputer, Schema, filled, fit_imputer

_CENTRE_ROWS = 5000
_BATCH_ROWS = 5000
_ROWS_AT_ONCE = 16_384
_LEAST_SLICED_ROWS = 200
_LEAST_SLICED_OVERLAP = 0.5
_MOST_STEPS = 27
_REFERENCE_SHARE = 0.9


class HarmonizingMap(nn.Module):
    """What a ``Harmonizer`` fits. Each batch has a ``CovariateStage`` and, if they help, sliced steps.

    Batches join a growing centre one by one, the nearest first, and are then fitted again to all the others. With no
    reference, one last linear map gives the whole the mean and the spread that the batches had on average.

    Args:
        schema: The features, the kept columns and the batches.
        seed: Chooses all that is random in a fit.

    Attributes:
        chains: A ``Chain`` for each of ``schema.batches``.
        anchor: The number of the batch that the centre grew from, or -1 after ``forget``.
    """

    anchor: Tensor
    centre: Tensor
    centre_weights: Tensor
    centre_context: Tensor

    def __init__(self, schema: Schema, seed: int = 0) -> None:
        super().__init__()
        self.schema = schema
        self.dim = schema.dim
        self.seed = seed
        self.chains = nn.ModuleList(self._chain() for _ in schema.batches)
        self.common = Chain([GaussianStage])
        for name in ("centre", "centre_weights", "centre_context", "anchor"):
            self.register_buffer(name, torch.empty(0))
        self.register_load_state_dict_pre_hook(take_saved_shapes)

    def _chain(self) -> Chain:
        return Chain([partial(CovariateStage, self.schema.levels, free=True)])

    def without_missing(self, rows: Tensor, batches: Tensor, training: Tensor) -> Tensor:
        """``rows`` (n, d) with their missing values drawn, as ``fit`` needs them. Only ``training`` (n,) is learnt
        from.
        """
        pooled = fit_imputer(rows[training])
        rows = rows.clone()
        imputers = list[Imputer]()
        for own in (batches == number for number in range(len(self.chains))):
            imputers.append(fit_imputer(rows[own & training], pooled))
            rows[own] = filled(rows[own], imputers[-1], derived_generator("gaps", len(imputers)))
        self.schema = replace(self.schema, imputers=[*imputers, pooled])
        return rows

    @torch.no_grad()
    def fit(
        self, rows: Tensor, batches: Tensor, context: Tensor, reference: int | None = None, bar: Any = None
    ) -> None:
        """Fit to ``rows`` (n, d), their ``batches``' numbers (n,) and their kept columns (n, k).

        ``reference`` is the number of a batch that stays where it is. ``bar`` is a tqdm bar, updated twice a batch.
        """
        places = [
            sample_rows((batches == number).nonzero()[:, 0], _BATCH_ROWS, derived_generator("batch"))
            for number in range(len(self.chains))
        ]
        clouds = [rows[own] for own in places]
        contexts = [context[own] for own in places]
        units = column_units(rows).float()
        sizes = torch.tensor([float(len(cloud)) for cloud in clouds])
        # The widest of the larger batches is the likeliest to hold every group.
        widths = torch.stack([(cloud / units).var(0, correction=0).sum() for cloud in clouds]) * (
            sizes / sizes.median()
        ).clamp_max(1)
        first = int(widths.argmax()) if reference is None else reference
        means = torch.stack([cloud.mean(0) / units for cloud in clouds])
        order = [number for number in (means - means[first]).norm(dim=1).argsort().tolist() if number != first]
        self.anchor = torch.tensor(first)
        moved = {first: clouds[first]}
        # With two batches the centre is known at once.
        rounds = [True] if len(order) == 1 else [False, True]
        with seeded(self.seed, "harmonize"):
            for is_last in rounds:
                for number in order:
                    self._set_centre(
                        {other: own for other, own in moved.items() if other != number}, contexts, reference
                    )
                    self.chains[number] = chain = self._fitted(clouds[number], contexts[number], is_last)
                    moved[number] = chain(clouds[number], contexts[number])
                    if bar is not None:
                        bar.update(2 if len(order) == 1 else 1)
            self._set_centre(moved, contexts, reference)
            self._replace_centre()
        if reference is None:
            pooled = [_about_one_mean(own) for own in ([moved[number] for number in range(len(clouds))], clouds)]
            self.common.fit(Batch(*pooled))

    def forget(self, rows: Tensor, context: Tensor) -> None:
        """Leave every known batch as it is. New ones are then matched to these ``rows``."""
        self.chains = nn.ModuleList(self._chain() for _ in self.chains)
        self.common.forget()
        self.anchor = torch.tensor(-1)
        with seeded(self.seed, "harmonize"):
            self._set_centre({0: rows}, [context], None)
            self._replace_centre()

    def _replace_centre(self) -> None:
        """The centre is stored so that batches can be added, and must not hold anyone's row."""
        centre = Batch(self.centre, self.centre, self.centre_weights, None, self.centre_context)
        self.centre, self.centre_weights, self.centre_context = stand_ins(centre, self.schema.levels)

    @torch.no_grad()
    def add(self, name: str, rows: Tensor, context: Tensor) -> None:
        """Fit a new batch to the stored centre. The others keep their maps."""
        index = sample_rows(torch.arange(len(rows)), _BATCH_ROWS, derived_generator("batch"))
        known = self.schema.imputers[:-1]
        pooled = self.schema.imputers[-1:]
        imputer = fit_imputer(rows, *pooled)
        with seeded(self.seed, "harmonize", name):
            whole = filled(rows[index], imputer, derived_generator("gaps", name))
            self.chains.append(self._fitted(whole, context[index], sliced=True))
        imputers = [*known, imputer, *pooled] if pooled else []
        self.schema = replace(self.schema, batches=[*self.schema.batches, name], imputers=imputers)

    def _set_centre(self, moved: dict[int, Tensor], contexts: Sequence[Tensor], reference: int | None) -> None:
        total = sum(map(len, moved.values()))
        # A batch gives rows by its size, and at least half of an equal part, so that a small one's groups are there.
        most = {
            number: max(_CENTRE_ROWS * len(own) // total, _CENTRE_ROWS // (2 * len(moved)))
            for number, own in moved.items()
        }
        if reference is not None:
            most[reference] = _CENTRE_ROWS
        index = {number: torch.randperm(len(own))[: most[number]] for number, own in moved.items()}
        self.centre = torch.cat([moved[number][own] for number, own in index.items()])
        self.centre_context = torch.cat([contexts[number][own] for number, own in index.items()])
        is_reference = torch.cat([torch.full((len(own),), number == reference) for number, own in index.items()])
        others = min(1.0, (1 / _REFERENCE_SHARE - 1) * int(is_reference.sum()) / max(1, int((~is_reference).sum())))
        self.centre_weights = torch.where(is_reference, 1.0, others or 1.0)

    def _fitted(self, rows: Tensor, context: Tensor, sliced: bool) -> Chain:
        whole = Batch(rows, self.centre, None, self.centre_weights, context, self.centre_context).without_far_values()
        chain = self._chain()
        linear = CovariateStage(self.schema.levels, free=True)
        # A kept number may hide a batch's effect, which then shows only among rows that are alike in it.
        if all(self.schema.levels) and is_in_place(whole):
            return chain
        if len(rows) == 1 or not linear.fit(whole, None):
            return chain
        if len(rows) < LEAST_STRETCHED_ROWS:
            linear.shorten(_evidence(linear.given(rows, context) - rows, self.centre))
        chain.append(linear)
        if sliced and len(rows) >= _LEAST_SLICED_ROWS and linear.overlap >= _LEAST_SLICED_OVERLAP:
            steps = SlicedStage(_MOST_STEPS)
            if steps.fit(*linear.advance(whole).split()):
                chain.append(steps)
        return chain

    def forward(self, rows: Tensor, batches: Tensor) -> Tensor:
        """Harmonise ``rows`` (n, d), given each one's place in ``schema.batches`` (n,). This is what is exported."""
        moved = rows
        for number, chain in enumerate(self.chains):
            moved = torch.where(batches[:, None] == number, chain(rows), moved)
        return self._finished(moved, rows)

    def _finished(self, moved: Tensor, rows: Tensor) -> Tensor:
        """A yes or no says who a row is, and is no measurement that a batch shifts. So it is copied."""
        moved = clipped(self.common(moved), self.schema.limits)
        copied = [kind == "boolean" for kind in self.schema.kinds]
        if any(copied):
            return torch.where(torch.tensor(copied, device=rows.device), rows, moved)
        return moved

    @torch.no_grad()
    def moved(self, rows: Tensor, batches: Tensor, context: Tensor | None = None) -> Tensor:
        """The same, but quicker, using the kept columns (n, k) where they are not NaN. A missing value stays NaN."""
        device = self.centre.device
        moved = rows.to(device, torch.promote_types(rows.dtype, torch.float32), copy=True)
        with full_precision(device):
            for number in batches.unique().tolist():
                for own in (batches == number).nonzero()[:, 0].split(_ROWS_AT_ONCE):
                    given = None if context is None else context[own].to(device)
                    moved[own] = self.schema.moved(moved[own], partial(self._of_batch, number, given), number)
        return moved.to(rows.device)

    def _of_batch(self, number: int, context: Tensor | None, rows: Tensor) -> Tensor:
        return self._finished(self.chains[number](rows, context), rows)

    def move(self, rows: Encoded, batch: Iterable[object] | None = None) -> Tensor:
        """``moved``, with the batches and the covariates that the rows bring, or with each row's ``batch``."""
        count = len(rows.points)
        numbers = self.schema.batch_numbers(self.schema.batch_cells(rows.annotations, batch), count)
        return self.moved(rows.points, numbers, self.schema.context(rows.annotations, count))

    def predict(self, rows: Any, batch: Iterable[object] | None = None) -> Tensor:
        """Harmonise a DataFrame, an AnnData or a file, or an array (n, d) with each row's ``batch``."""
        return self.move(self.schema.encode(rows), batch)

    def as_checkpoint(self) -> dict[str, Any]:
        return {
            "hyper_parameters": {"seed": self.seed},
            "state_dict": self.state_dict(),
            CHECKPOINT_KEY: {"format": FORMAT, "schema": asdict(self.schema)},
        }


def _evidence(moves: Tensor, centre: Tensor) -> float:
    """The fraction of their mean move that a few rows prove: James and Stein's, less the chance of one odd row."""
    variances = centre.var(0, correction=0)
    size = (moves.mean(0).square() / variances)[variances > 0].mean().nan_to_num().item()
    return max(0.0, 1 - 1 / max(len(moves) * size, 1e-9)) * (1 - 1 / len(moves) ** 2)


def _about_one_mean(clouds: Sequence[Tensor]) -> Tensor:
    return torch.cat([cloud - cloud.mean(0) for cloud in clouds]) + torch.cat(list(clouds)).mean(0)

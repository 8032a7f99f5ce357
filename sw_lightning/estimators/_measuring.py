"""Measuring a trained map on held-out rows, beside closed forms."""

from collections.abc import Mapping
from copy import deepcopy

import numpy as np
import torch
from torch import Tensor

from sw_lightning._common.figures import principal_plane, thinned
from sw_lightning._common.numerics import clipped
from sw_lightning._common.progress import tracked
from sw_lightning._common.random import derived_generator, sample_rows, seeded
from sw_lightning.comparison import with_classes
from sw_lightning.estimators._data import TrainingData
from sw_lightning.fitting import FLOW_MATCHING, Learner
from sw_lightning.maps import Body, Flow, Generation, Residual, Subspace
from sw_lightning.metrics import Quality, apart, baselines, c2st, column_errors, kept_share, quality
from sw_lightning.reports import Report, StageResult, before_and_after
from sw_lightning.stages import Batch, SlicedMap, far_values, fit_shares, thinning, unlike_planes
from sw_lightning.tables import drawn_classes

# Maps that are the same still differ by this many deviations, which can move a classifier's accuracy.
_ROUNDING = 1e-3
_NAMED_VALUES = 3
_LEAST_CLUSTERED_ROWS = 60
_FORCED_FRACTION = 0.05
_JUDGED_ROWS = 1000
_COMPARED_CELLS = 2 * 10**7
_ROWS_AT_ONCE = 100
_NEARER = 1 / 3
_COPY_MARGIN = 0.05


def measured(data: TrainingData, learner: Learner) -> Report:
    """The report of a trained map in eval mode. Nothing here was fitted to the held-out target."""
    target = data.target.held_out
    held = _held_out(data, learner)
    device = held.source.device
    inputs = held.source.cpu()
    traced = _traced(learner, held)
    outputs = learner.map(held.source, held.source_context).cpu()
    lines = {"model": outputs, **_baselines(data, learner, held)}

    notes = _far_value_notes(data, bool(learner.method.validation))
    changes: dict[str, float] = {}
    if data.source is not None:
        changes, note = data.schema.changes(inputs, outputs)
        notes.insert(0, note)
    if data.missing:
        notes.append(
            "Missing values in the held-out rows were filled, from the rest of each row, to measure these figures."
        )
    checks: dict[str, float] = {}
    if data.source is None:
        checks = _generator_checks(data, outputs, notes)
    weighted = learner.start.advance(held)
    ours = torch.ones(len(outputs), dtype=torch.bool)
    theirs = torch.ones(len(target), dtype=torch.bool)
    real_rows = lines.pop("real_rows")
    if weighted.source_weights is not None and weighted.target_weights is not None:
        ours = thinning(weighted.source_weights).cpu()
        theirs = thinning(weighted.target_weights).cpu()
        notes.append("C2ST and the distances are of rows that were thinned to the proportions that the model aims at.")
        if data.schema.covariates:
            real_rows = real_rows[:0]
        else:
            real = learner.start.advance(Batch(inputs[:2], real_rows).like(learner.map.like))
            real_rows = real_rows[thinning(real.shares()[1]).cpu()]
    elif data.source is not None:
        notes += _unequal_share_notes(Batch(data.source.train, data.target.train))

    known: list[tuple[Tensor, Quality]] = []

    def measure(rows: Tensor, brief: bool = False) -> Quality:
        for other, line in known:
            if ((other - rows).abs() <= _ROUNDING * target.std(0, correction=0)).all():
                return line
        known.append(
            (rows, quality(rows[ours], target[theirs], data.source and inputs[ours], brief=brief, device=device))
        )
        return known[-1][1]

    qualities = {name: measure(rows) for name, rows in tracked("report", lines.items())}
    if len(real_rows):
        qualities["real_rows"] = quality(real_rows[: int(ours.sum())], target[theirs], device=device)
    after = {name: measure(clipped(rows, learner.limits), True) for name, rows in tracked("stages", traced.items())}
    stages = [StageResult(name, round(seconds, 1), after.get(name)) for name, seconds in learner.seconds.items()]
    stages.sort(key=lambda stage: list(after).index(stage.name) if stage.name in after else len(after))
    points = _who_changed(data, lines, qualities) or _plain_points(data, lines["gaussian_map"], outputs, learner.body)
    worst = int(column_errors(outputs[ours], target[theirs]).argmax())
    return Report(
        qualities, stages, data.schema.names[worst], learner.choices.kept_step, notes, points, checks, changes
    )


def _traced(learner: Learner, held: Batch) -> dict[str, Tensor]:
    """The rows after each phase that was kept, by its name."""
    traced = {}
    for operation in learner.map:
        if isinstance(operation, Residual) and learner.method.start_name:
            start = operation.unmoved(operation.standard(held.source, 0))
            traced[learner.method.start_name] = operation.centres[1] + start * operation.units[1] * operation.varies
        if isinstance(operation, Flow) and learner.whitening is not None:
            taught = deepcopy(operation)
            taught.network = learner.kept  # type: ignore[assignment]
            traced[FLOW_MATCHING] = taught.advance(held).source
        held = operation.advance(held)
        if not (isinstance(operation, Body) and learner.choices.kept_step == 0):
            traced[operation.name] = held.source
    return {name: rows.cpu() for name, rows in traced.items() if name in learner.seconds}


def _held_out(data: TrainingData, learner: Learner) -> Batch:
    target = data.target.held_out
    if data.source is None:
        assert isinstance(learner.map, Generation)
        inputs = torch.randn(len(target), learner.map.noise_dim, generator=torch.Generator().manual_seed(0))
    else:
        inputs = data.source.held_out
    contexts = [data.context(side).held_out for side in data.splits] if data.schema.covariates else []
    return Batch(inputs, target, None, None, *contexts).like(learner.map.like)


def _baselines(data: TrainingData, learner: Learner, held: Batch) -> dict[str, Tensor]:
    """They are rounded and bounded as the model is, or that alone would put it ahead."""
    source = data.source and data.source.train
    inputs = held.source.cpu()
    lines = dict(baselines(source, data.target.train, None if source is None else inputs, len(inputs)))
    unchanged = {"real_rows": lines.pop("real_rows")}
    if source is not None:
        unchanged["start"] = inputs
    if learner.method.stand_in:
        rival = learner.map if learner.is_network_left_out else learner.start + learner.aside
        lines["sliced_map"] = rival(held.source, held.source_context).cpu()
    elif source is not None:
        lines["sliced_map"] = SlicedMap(source, data.target.train)(inputs)
    return {name: clipped(rows, learner.limits) for name, rows in lines.items()} | unchanged


def _plain_points(data: TrainingData, before: Tensor, outputs: Tensor, body: Body) -> dict[str, np.ndarray]:
    """The first plane is the principal one. The others show what the Gaussian map, ``before``, does not match."""
    target = data.target.held_out
    clouds = {"Gaussian map": before, "generated" if data.source is None else "translated": outputs, "target": target}
    planes = [principal_plane(*(split.held_out for split in data.splits.values()))]
    if target.shape[1] > 2:
        found = None
        if isinstance(body, Flow):
            found = Subspace(centre=body.centre, project=body.project[:, body.costs[:-1] > 0]).cpu().float()
        planes += unlike_planes(before, data.target.train, found)
    clouds = clouds if data.source is None else {"source": data.source.held_out} | clouds
    return {name: (thinned(rows) @ torch.cat(planes, dim=1)).numpy() for name, rows in clouds.items()}


def _who_changed(
    data: TrainingData, lines: Mapping[str, Tensor], qualities: dict[str, Quality]
) -> dict[str, np.ndarray]:
    """If rows have classes, add kept and apart to the ``qualities``, and return points that show those classes."""
    if data.source is None or (classes := data.classes()) is None:
        return {}
    name, names, ((_, ours), (known_classes, theirs)) = classes
    known, target = data.target
    for line in ("start", "gaussian_map", "model"):
        qualities[line] = qualities[line]._replace(
            kept=kept_share(lines[line], ours, known, known_classes), apart=apart(lines[line], ours, target, theirs)
        )
    qualities["real_rows"] = qualities.get("real_rows", Quality())._replace(
        kept=kept_share(target, theirs, known, known_classes), apart=apart(known, known_classes, target, theirs)
    )
    sides = (torch.arange(len(ours) + len(theirs)) >= len(ours)).float()
    colours = {"set": (sides, ["source", "target"]), name: (torch.cat([ours, theirs]), names)}
    return before_and_after(torch.cat([lines["start"], target]), torch.cat([lines["model"], target]), colours)


def _unequal_share_notes(rows: Batch) -> list[str]:
    if min(len(rows.source), len(rows.target)) < _LEAST_CLUSTERED_ROWS:
        return []
    with seeded("shares"):
        stage = fit_shares(rows.sample(5000).without_far_values())
    if stage.forced < _FORCED_FRACTION + (1 / len(rows.source) + 1 / len(rows.target)) ** 0.5:
        return []
    return [
        f"The sets hold separate groups in different shares, so matching them turns about {stage.forced:.0%} of the "
        "rows into another group. If rows should keep their class, use --shares free or --keep."
    ]


def _far_value_notes(data: TrainingData, left_out: bool) -> list[str]:
    notes = []
    for side, split in data.splits.items():
        rows = torch.cat([split.train, split.held_out])
        places = far_values(rows).nonzero().tolist()
        distances = (rows - rows.median(0).values).abs()
        ratios = distances / distances.median(0).values.clamp_min(1e-30)
        places.sort(key=lambda place, ratios=ratios: -ratios[*place])  # type: ignore[misc]
        named = [
            f"{rows[row, column].item():,.7g} in column {data.schema.names[column]}"
            for row, column in places[:_NAMED_VALUES]
        ]
        if named:
            more = f", and {len(places) - len(named)} more" if len(places) > len(named) else ""
            effect = "The fit gives such rows no say" if left_out else "They may ruin this preset's map"
            notes.append(f"The {side} has outliers, far from its other values: {', '.join(named)}{more}. {effect}.")
    return notes


def _generator_checks(data: TrainingData, outputs: Tensor, notes: list[str]) -> dict[str, float]:
    """Copies, and a table's other columns. It adds its sentences to ``notes``."""
    parts = [data.target.train, data.target.held_out, outputs]
    rng = np.random.default_rng(0)
    classes = torch.empty(sum(map(len, parts)), 0)
    if data.schema.category_sampler is not None and data.other_classes is not None:
        drawn = drawn_classes(data.schema.category_sampler, outputs, rng)
        classes = torch.cat([*data.other_classes, torch.from_numpy(drawn)])
    train, held, made = with_classes(torch.cat(parts), list(classes.T.numpy())).split(list(map(len, parts)))
    # Where measurements repeat exactly, the same individuals are in both parts, and real rows are no floor.
    is_new = torch.ones(len(held), dtype=torch.bool)
    if (parts[0] % 1).any():
        distinct = torch.cat(parts[:2]).unique(dim=0, return_inverse=True)[1]
        is_new = ~torch.isin(distinct[len(train) :], distinct[: len(train)])
    floor = _copied_share(held[is_new], train) if is_new.any() else 0.0
    checks = {"copied": _copied_share(made, train), "copied_floor": floor}
    notes.append(
        f"{checks['copied']:.1%} of generated rows are copies or near copies of a training row, as are "
        f"{checks['copied_floor']:.1%} of new real rows."
    )
    if checks["copied"] > checks["copied_floor"] + _COPY_MARGIN + len(held) ** -0.5:
        notes[-1] += " The generator copies its training rows."
    if not classes.shape[1] or (ours := c2st(made, held, features="columns")) is None:
        return checks
    # The baseline keeps the model's features, and draws each other column by itself.
    classes[-len(made) :] = classes.gather(
        0, torch.from_numpy(rng.integers(len(train), size=(len(made), classes.shape[1])))
    )
    _, held, made = with_classes(torch.cat(parts), list(classes.T.numpy())).split(list(map(len, parts)))
    baseline = c2st(made, held, features="columns") or ours
    notes.append(
        f"The table above is of the numeric columns. Over all columns and missing values, C2ST is {ours}, and it "
        f"would be {baseline.value:.1%} if the other columns were drawn independently."
    )
    return checks | {"c2st_all_columns": ours.value, "c2st_independent_columns": baseline.value}


def _copied_share(rows: Tensor, training: Tensor) -> float:
    """A copy is three times as near to one training row as to any other (Yoon et al., 2023)."""
    training = (
        sample_rows(training, _COMPARED_CELLS // training.shape[1], derived_generator("copies")).unique(dim=0).double()
    )
    if len(training) < 2:
        return float((rows == training).all(1).float().mean())
    nearest = torch.cat(
        [
            torch.cdist(part.double(), training).topk(2, largest=False).values
            for part in rows[:_JUDGED_ROWS].split(_ROWS_AT_ONCE)
        ]
    )
    return float((nearest[:, 0] <= _NEARER * nearest[:, 1]).float().mean())

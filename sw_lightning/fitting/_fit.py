"""A fit from top to bottom: ``begin``, then SW steps on ``Begun.clouds``, and then ``finish``."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sw_lightning._common import distributed as group
from sw_lightning._common.batch import Batch
from sw_lightning._common.modes import in_eval_mode, placed
from sw_lightning._common.numerics import full_precision
from sw_lightning._common.random import Draws, derived_generator, derived_seed, seeded
from sw_lightning.fitting._learner import CloudPair, Learner
from sw_lightning.fitting._smoothing import Smoothing
from sw_lightning.fitting._teaching import FLOW_MATCHING, paired, teach
from sw_lightning.maps import Body, Conditions, Generation, Limits, Map, Model, Unmoved
from sw_lightning.stages import Problem, alike_columns, fit_steps, quantiles

_LEAST_VOUCHING_ROWS = 30


class Begun(NamedTuple):
    """A fit between ``begin`` and ``finish``.

    Attributes:
        learner: Its ``map`` is the start and the network.
        problem: The rows as the start leaves them.
        given: The same before the start.
        seed: Chooses all that is random.
        smoothing: For the source's batches, if validation rows asked for any.
    """

    learner: Learner
    problem: Problem
    given: Problem
    seed: int
    smoothing: Smoothing | None = None

    def clouds(self, batch: Batch, step: int = 0, progress: float | None = 0.0) -> CloudPair:
        """What SW should compare for this batch, at that step and fraction of the run."""
        standard = self.learner.standard(batch)
        if self.smoothing is not None:
            draws = _draws(standard.source.device, self.seed, "smoothing", step)
            standard = standard._replace(source=self.smoothing(standard.source, self.learner.choices.smoothing, draws))
        return self.learner.clouds(standard, progress=progress)

    def score(self, operations: Map) -> float:
        """How far these operations leave the validation rows from their target. Lower is better."""
        like, rows = self.learner.map.like, self.problem.validation
        assert rows is not None
        with in_eval_mode(placed(operations, like)), full_precision(like.device):
            moved = operations.advance(rows.sample(2000, "validation").like(like))
            return self.learner.method.stopping.measure(moved, self.learner.body, self.problem.discrepancy)

    def validate(self, step: int) -> float | None:
        """Offer the present weights to the learner, and return their score. None if there are no validation rows."""
        if self.problem.validation is None:
            return None
        score = group.agreed(self.score(Map([self.learner.body])), self.learner.map.like.device)
        self.learner.offer(step, score)
        return score


def begin(
    learner: Learner, training: Batch, validation: Batch | None, seed: int = 0, updates: float = math.inf
) -> Begun:
    """Fit all that comes before SW training. In a process group, every rank must call it with the same rows.

    Args:
        learner: A new one. Its ``map`` then holds the start and the network, which is ready for an optimiser.
        training: The rows to learn from. A generator's source is empty.
        validation: The rows that make every choice, such as ``Batch.split`` sets aside.
        seed: Chooses all that is random.
        updates: The number of SW steps that will follow. A brief run is taught briefly.
    """
    method, body, choices = learner.method, learner.body, learner.choices
    given = _problem(learner, training, validation)
    _check_classes(learner, training, validation)
    start = _on_first_rank(learner, seed, lambda: fit_steps(learner.first_steps, given, learner.seconds)[0])
    problem = given.after(start)
    with _timed(learner, method.start_name):
        _fit_coordinates(learner, problem.training, seed)
    stand_in = _on_first_rank(learner, seed, lambda: fit_steps(method.stand_in, problem, learner.seconds)[0])
    choices.start_length, choices.stand_in_length = len(start.operations), len(stand_in.operations)
    learner.arrange(start + Map([body]), stand_in)

    begun = _with_conditions(Begun(learner, problem, given, seed))
    if method.teaching is not None:
        with _timed(learner, FLOW_MATCHING):
            _teach(begun, updates)
    taught = begun.validate(0)
    if learner.whitening is not None:
        _whiten_features(begun)
    if method.stand_in and taught is not None:
        choices.is_hopeless = _prefers(begun, learner.aside, taught / method.hope)
    return _with_smoothing(begun)


def finish(begun: Begun, step: int) -> Model:
    """After that many SW steps, choose the weights, keep the network or its stand-in, and fit the last operations."""
    learner, problem = begun[:2]
    method, body, choices = learner.method, learner.body, learner.choices
    score = begun.validate(step) if step else choices.best
    if learner.kept is not None and choices.kept_step not in (None, step):
        body.network.load_state_dict(learner.kept.state_dict())
        score = choices.best
    used, aside = Map([body]), Map(learner.aside)
    after = _last_steps(begun, used)
    if method.stand_in and problem.validation is not None and _prefers(begun, aside, score or 0.0):
        # The network may only lack what the last steps mend, so the two are compared again with those.
        rivals_after = _last_steps(begun, aside)
        if choices.is_hopeless or _prefers(begun, aside + rivals_after, begun.score(used + after)):
            used, aside, after = aside, used, rivals_after
    limits = [] if learner.limits is None else [Limits(limits=learner.limits.clone())]
    whole = learner.start + used + after + Map(limits)
    learner.arrange(whole + _spared(begun, whole), aside)
    choices.is_finished = True
    return learner.map


def resumed(learner: Learner, training: Batch, validation: Batch | None, seed: int = 0) -> Begun:
    """What ``begin`` returned, for a learner that has begun already."""
    given = _problem(learner, training, validation)
    problem = given.after(deepcopy(learner.start).cpu().float())
    return _with_smoothing(_with_conditions(Begun(learner, problem, given, seed)))


def set_aside(rows: Batch, share: float, most: int = 2000) -> tuple[Batch, Batch | None]:
    """Training and validation rows, with none that is far. With a ``share`` of 0, all rows are trained on."""
    if not all(cloud.isfinite().all() for cloud in rows[:2]):
        raise ValueError("the training rows hold NaN or infinite values; remove or fill them")
    return rows.without_far_values().split(share, most) if share else (rows, None)


def _problem(learner: Learner, training: Batch, validation: Batch | None, most_rows: int = 200_000) -> Problem:
    def prepared(rows: Batch, noises: int) -> Batch:
        rows = rows.sample(most_rows).each(lambda part: part.detach().cpu().float())
        if not isinstance(learner.map, Generation):
            return rows
        generator = derived_generator("noise", noises)
        noise = torch.randn(noises, learner.map.noise_dim, generator=generator)
        labels = rows.target_context
        labels = None if labels is None else labels[torch.randint(len(labels), (noises,), generator=generator)]
        return rows._replace(source=noise, source_context=labels)

    return Problem.of(prepared(training, 24_000), validation and prepared(validation, 2000))


def _check_classes(learner: Learner, *parts: Batch | None) -> None:
    if learner.map.num_classes is None or not len((rows := Batch.joined(*filter(None, parts))).source):
        return
    ours, theirs = (context.cpu().unique() for context in rows[4:] if context is not None)
    if len(lacking := ours[~torch.isin(ours, theirs)]):
        raise ValueError(
            f"the source has rows of the class {lacking[0].item():g}, and the target has none; "
            "give the target some, or leave that class out of the source"
        )


def _fit_coordinates(learner: Learner, rows: Batch, seed: int) -> None:
    body = learner.body

    def fitted() -> list[dict[str, Any]]:
        if learner.method.coordinates is not None:
            learner.method.coordinates(body, rows)
        if body.conditions.numbers:
            known = torch.cat([context for context in rows[4:] if context is not None])
            body.conditions.knots = quantiles(known.T, torch.linspace(0, 1, Conditions.KNOTS))
        return [dict(body.named_buffers(recurse=False)), dict(body.named_children()) | {"network": None}]

    buffers, parts = _on_first_rank(learner, seed, fitted)
    for name, value in (buffers | parts).items():
        if value is not None:
            setattr(body, name, value)
    if not all(buffer.isfinite().all() for buffer in placed(body, learner.map.like).buffers()):
        raise ValueError(
            f"the data's range does not fit in {learner.map.like.dtype}; train in 32-bit or mixed precision"
        )


def _with_conditions(begun: Begun) -> Begun:
    begun.problem.discrepancy.conditions = deepcopy(begun.learner.body.conditions).cpu().float()
    return begun


def _standard(body: Body, rows: Batch, device: torch.device) -> Batch:
    rows = rows.each(lambda part: part.to(device))
    return rows._replace(source=body.standard(rows.source, 0), target=body.standard(rows.target, 1))


def _with_smoothing(begun: Begun) -> Begun:
    learner = begun.learner
    if not learner.choices.smoothing:
        return begun
    with seeded(begun.seed, "smoothing"):
        source = learner.body.standard(begun.problem.training.source.to(learner.map.like), 0)
        return begun._replace(smoothing=Smoothing(source))


def _teach(begun: Begun, updates: float) -> None:
    """With more smoothing each time, for as long as the network learns the rows by heart and validation rows gain."""
    learner, (training, validation, _) = begun[:2]
    teaching, device = learner.method.teaching, learner.map.like.device
    assert teaching is not None
    steps = teaching.steps_for(training.effective_rows(), updates)

    def taught() -> tuple[float, dict[str, Tensor]]:
        body = deepcopy(learner.body).float().requires_grad_()
        rows = _standard(body, training, device)
        with seeded(begun.seed, "pairs", group.rank()):
            pairs = paired(rows, body, teaching, steps)
        best: tuple[float, dict[str, Tensor]] = (0.0, {})
        least = math.inf
        for amount in teaching.smoothings_for(training.effective_rows()):
            draws = _draws(device, begun.seed, "teaching")
            body.network.load_state_dict(learner.body.network.state_dict())
            smoothed = partial(Smoothing(rows.source), amount=amount, draws=draws) if amount else torch.nn.Identity()
            teach(body, pairs, smoothed, teaching, steps, draws)
            score = 0.0 if validation is None else group.agreed(begun.score(Map([deepcopy(body)])), device)
            if score >= least and best[1]:
                break
            weights = {name: value.cpu().clone() for name, value in body.network.state_dict().items()}
            best, least = (amount, weights), score
            if validation is None or not _knows_by_heart(body, training, validation, device):
                break
        return best

    # On CPUs, exchanging gradients would cost more than sharing the rows saves.
    with seeded(begun.seed, "teaching"), torch.enable_grad(), full_precision(device):
        amount, weights = group.from_first_rank(taught) if device.type == "cpu" else taught()
    learner.choices.smoothing = amount - teaching.smoothings[0]
    learner.body.network.load_state_dict(weights)


@torch.no_grad()
def _knows_by_heart(body: Body, training: Batch, validation: Batch, device: torch.device) -> bool:
    """Such a network scatters new rows more widely than those that it was taught on."""
    parts = (_standard(body, rows.sample(2000), device) for rows in (training, validation))
    known, new = (body.moved(rows.source, rows.source_context).var(0).sum().item() for rows in parts)
    return group.agreed(new - 1.3 * known, device) > 0


@torch.no_grad()
def _whiten_features(begun: Begun) -> None:
    learner = begun.learner
    assert learner.kept is not None and learner.whitening is not None
    learner.kept.load_state_dict(learner.body.network.state_dict())
    rows = begun.problem.training.sample(10_000).like(learner.map.like)
    learner.whitening.fit(learner.hidden_layer(learner.body.standard(rows.target, 1), rows.target_context))


def _prefers(begun: Begun, stand_in: Map, score: float) -> bool:
    """The simpler map wins a near tie with that score, and too few validation rows cannot vouch for a network."""
    learner, validation = begun.learner, begun.problem.validation
    assert validation is not None
    if validation.effective_rows() < _LEAST_VOUCHING_ROWS:
        return True
    lead = (1 - learner.method.margin) * begun.score(stand_in) - score
    return not group.agreed(lead, learner.map.like.device) > 0


def _last_steps(begun: Begun, operations: Map, most_rows: int = 20_000) -> Map:
    learner, (training, validation, discrepancy) = begun[:2]

    def moved(rows: Batch) -> Batch:
        with in_eval_mode(operations):
            rows = operations.advance(rows.sample(most_rows).like(learner.map.like))
        return rows.each(lambda part: part.cpu().float())

    def fitted() -> Map:
        problem = Problem(moved(training), validation and moved(validation), discrepancy)
        return fit_steps(learner.method.after, problem, learner.seconds)[0]

    return _on_first_rank(learner, begun.seed, fitted) if learner.method.after else Map()


def _spared(begun: Begun, whole: Map) -> Map:
    """The tests see only pairs of columns, so validation rows must confirm that the map loses nothing by it."""
    learner, (training, validation, discrepancy) = begun.learner, begun.given

    def fitted() -> Map:
        if validation is None or validation.effective_rows() < _LEAST_VOUCHING_ROWS:
            return Map()
        if not (columns := alike_columns(training, discrepancy.conditions)).any():
            return Map()
        unmoved = Unmoved(columns=columns.float())
        with in_eval_mode(placed(whole, learner.map.like)):
            moved = whole.advance(validation.like(learner.map.like)).each(lambda part: part.cpu().float())
        spared = moved._replace(source=unmoved.restored(moved.source, validation.source))
        return Map([unmoved] * (discrepancy(spared) <= max(discrepancy(moved), discrepancy.INDISTINCT) + 1))

    return _on_first_rank(learner, begun.seed, fitted) if learner.method.spares_columns else Map()


def _on_first_rank(learner: Learner, seed: int, fit: Callable[[], Any]) -> Any:
    """All ranks then have the same result, though eigenvectors may differ between machines."""
    with seeded(seed, "stages"), full_precision(torch.device("cpu")), torch.no_grad():
        result, learner.seconds = group.from_first_rank(lambda: (fit(), learner.seconds))
    return result


def _draws(device: torch.device, *keys: int | str) -> Draws:
    return Draws(None, torch.float32, device, torch.Generator(device).manual_seed(derived_seed(*keys, group.rank())))


@contextmanager
def _timed(learner: Learner, name: str | None) -> Iterator[None]:
    started = time.perf_counter()
    yield
    if name is not None:
        learner.seconds[name] = time.perf_counter() - started

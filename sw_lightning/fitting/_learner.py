"""A map while it is being fitted: the model, and the training state beside it."""

import math
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from sw_lightning._common.batch import Batch
from sw_lightning._common.modes import in_eval_mode, in_fast_precision, placed
from sw_lightning._common.numerics import full_precision
from sw_lightning._common.paths import first_line
from sw_lightning.fitting._methods import Method
from sw_lightning.formats import below, packed, unpacked
from sw_lightning.loss import Whitening
from sw_lightning.maps import Body, Conditions, Flow, FlowNetwork, Generation, Map, Model, Potential, Residual
from sw_lightning.stages import Step, covariates, free_shares, own_stages


class CloudPair(NamedTuple):
    """What ``SWModule.clouds`` returns. A plain tuple of its first two or four fields will do.

    Attributes:
        x: The cloud that the module makes, shape (n, d), or (pairs, n, d) for a batch of clouds.
        y: The cloud that it should match, shape (m, d) or (pairs, m, d).
        x_weights: Shape (n,), or None for equal weights.
        y_weights: Shape (m,), likewise.
        penalty: A scalar that is added to what training descends. The automatic rate takes it to be mild.
        x_labels: Whole numbers, shape (n,). With labels, rows meet only rows of their own class.
        y_labels: Shape (m,), likewise.
    """

    x: Tensor
    y: Tensor
    x_weights: Tensor | None = None
    y_weights: Tensor | None = None
    penalty: Tensor | None = None
    x_labels: Tensor | None = None
    y_labels: Tensor | None = None


@dataclass
class Choices:
    """What a fit has settled so far.

    Attributes:
        start_length: The number of operations before the network. None until the fit has begun.
        stand_in_length: The number that could stand in for it.
        smoothing: The amount of ``Smoothing`` that the source gets in SW steps.
        kept_step: The step whose weights validation prefers. None if there has been none.
        best: The lowest score so far.
        stalled: The number of scores since then.
        is_hopeless: Whether the network was so far behind the stand-in, once taught, that SW need not train it.
        is_finished: Whether the map has its last operations.
    """

    start_length: int | None = None
    stand_in_length: int = 0
    smoothing: float = 0.0
    kept_step: int | None = None
    best: float = math.inf
    stalled: int = 0
    is_hopeless: bool = False
    is_finished: bool = False


class Learner(nn.Module):
    """Builds the network for a ``Method``, and holds it from ``begin`` to ``finish``.

    Args:
        method: What is fitted, and how.
        model: An empty ``Translation`` or ``Generation``.
        hidden: The network's hidden widths. None takes the method's.
        network: A network of the user's, in place of the method's.
        levels: For each column of the rows' context, its number of classes, or 0 for a number.
        free: Let groups of rows have different shares in the two clouds.

    Attributes:
        map: The model. At every moment it is a whole map, and prediction reads nothing else.
        aside: The operations that are not in it: the network's, or else those that could stand in for that.
        kept: The second copy of the network. It has the best weights so far or, if the loss sees its features, those
            that flow matching left.
        whitening: From its hidden layer to those features. None if the loss sees only the rows.
        limits: What ``finish`` holds the outputs to, as ``clipped`` takes them, or None.
        choices: Its ``Choices``.
        seconds: How long each phase took, by name.
    """

    def __init__(
        self,
        method: Method,
        model: Model,
        hidden: Sequence[int] | None = None,
        network: nn.Module | None = None,
        levels: Sequence[int] = (),
        free: bool = False,
    ) -> None:
        super().__init__()
        self.method = method
        self.levels = list(levels)
        self.free = free
        self.map = model
        self.aside = Map()
        first: list[Step] = [partial(covariates, levels=levels, free=free)] if levels else [free_shares] * free
        if isinstance(model, Generation):  # noise must become rows before its classes can be moved apart
            self.first_steps = [*method.before, *first] if method.before else []
        else:
            self.first_steps = [*first, *method.before]
        body = self._new_body(hidden, network)
        (self.aside if method.before else self.map).operations.append(body)
        self.kept = deepcopy(body.network).requires_grad_(False) if method.validation else None
        self.whitening = None
        if isinstance(body, Flow) and method.features:
            self.whitening = Whitening(body.network.last.in_features, min(method.features, 4 * body.network.dim))
        self.limits: Tensor | None = None
        self.choices = Choices()
        self.seconds: dict[str, float] = {}
        self.register_load_state_dict_pre_hook(_take_stored_parts)

    def _new_body(self, hidden: Sequence[int] | None, network: nn.Module | None) -> Body:
        method, model = self.method, self.map
        dim = model.dim or 0
        of_noise = isinstance(model, Generation) and not method.before
        if network is not None:
            has_labels = model.num_classes is not None
            body = Residual(network, self.levels if has_labels else (), of_noise, has_labels)
            if model.dim is not None:
                _check_own_network(body, model.noise_dim if of_noise else dim, dim, method.name)  # type: ignore[arg-type]
            return body
        hidden = method.hidden_widths(dim) if hidden is None else hidden
        # With conditions, a potential's gradient would be no optimal map.
        levels = () if method.network is Potential else self.levels
        is_flow = method.network is FlowNetwork
        outputs = min(dim, method.components) + 1 if is_flow else dim
        inputs = (model.noise_dim if isinstance(model, Generation) and of_noise else outputs) + Conditions(levels).width
        built: Any = method.network([inputs, *hidden, outputs])
        return Flow(built, levels, method.passes) if is_flow else Residual(built, levels, of_noise)

    @property
    def body(self) -> Body:
        """The network's operation, wherever it is."""
        return next(one for one in (*self.map, *self.aside) if isinstance(one, Body))

    @property
    def start(self) -> Map:
        """The operations before the network."""
        return Map(list(self.map)[: self.choices.start_length or 0])

    @property
    def is_network_left_out(self) -> bool:
        return self.choices.is_finished and self.body in list(self.aside)

    @property
    def seen_width(self) -> int:
        """The number of columns in the clouds that the loss gets."""
        body = self.body
        width = body.network.dim if isinstance(body, Flow) else self.map.dim or 0
        if isinstance(body, Residual) and len(body.bounds):
            width = body.bounds.shape[1]
        return width + len(body.conditions.numbers) + (0 if self.whitening is None else self.whitening.width)

    def arrange(self, used: Map, aside: Map) -> None:
        """Make the first of these the model."""
        for holder, operations in ((self.map, used), (self.aside, aside)):
            holder.operations = nn.ModuleList(operations)
        placed(self, self.map.like).train(self.training)

    def reopen(self) -> None:
        """The network will change again, so what was fitted after it no longer holds."""
        body, start = self.body, self.start
        rest = list(self.map)[len(start.operations) :] if self.is_network_left_out else list(self.aside)
        stand_in = rest[: self.choices.stand_in_length]
        self.arrange(start + Map([body]), Map(stand_in))
        self.choices.is_finished = False

    def standard(self, batch: Batch) -> Batch:
        """The batch as the network gets it."""
        body = self.body
        with full_precision(batch.target.device):
            batch = self.start.advance(batch)
            return batch._replace(source=body.standard(batch.source, 0), target=body.standard(batch.target, 1))

    def moved(self, standard: Batch) -> Tensor:
        body = self.body
        if not isinstance(body, Flow):
            return body.moved(standard.source, standard.source_context)
        with in_fast_precision(standard.source.device, body.network.last.in_features, body.network.last.weight.dtype):
            return body.moved(standard.source, standard.source_context)

    def hidden_layer(self, standard: Tensor, context: Tensor | None) -> Tensor:
        """The taught flow's, near the end of its paths, where it has learned most about the target."""
        flow: Any = self.kept
        with in_fast_precision(standard.device, flow.last.in_features, flow.last.weight.dtype):
            clocks = flow.clocks(standard.new_full((1, 1), self.method.feature_time))
            return flow.hidden(self.body.conditions(standard, context), clocks)

    def seen(self, standard: Tensor, context: Tensor | None) -> Tensor:
        """What the loss gets of standard rows: the network's view of them, their features, and their kept numbers."""
        body = self.body
        seen = body.seen(standard)
        if self.whitening is not None:
            seen = torch.cat([seen, self.whitening(self.hidden_layer(standard, context)).to(seen.dtype)], dim=1)
        return body.conditions.beside(seen, context, seen.shape[1] ** 0.5 / 2)

    def clouds(self, standard: Batch, moved: Tensor | None = None, progress: float | None = None) -> CloudPair:
        """What SW compares, for a ``standard`` batch. ``progress``, the fraction of the run that is done, weighs the
        method's penalty, and None leaves that out.
        """
        moved = self.moved(standard) if moved is None else moved
        penalty = None
        if self.method.penalty is not None and progress is not None:
            penalty = self.method.penalty(self.body, standard, moved, progress)
        x, y = self.seen(moved, standard.source_context), self.seen(standard.target, standard.target_context)
        labels = map(Conditions(self.levels).labels, standard[4:])
        return CloudPair(x, y, standard.source_weights, standard.target_weights, penalty, *labels)

    def clouds_of_map(self, batch: Batch) -> CloudPair:
        """The same for the whole map as it stands. Until the network has coordinates, they are the rows themselves."""
        with full_precision(batch.target.device):
            batch = self.map.advance(batch) if self.map.operations else batch._replace(source=self.map(batch.source))
            if self.choices.start_length is None and self.method.before:
                x, y = (pad(cloud, (0, self.seen_width - cloud.shape[1])) for cloud in batch[:2])
                return CloudPair(x, y, *batch[2:4])
            moved, target = (self.body.standard(cloud, 1) for cloud in batch[:2])
        return self.clouds(batch._replace(target=target), moved)

    def verdict(self) -> str | None:
        """What a finished fit kept and left out, if it had a choice."""
        step, is_taught = self.choices.kept_step, self.method.teaching is not None
        if step is None:
            return None
        if self.is_network_left_out:
            reason = "The validation rows preferred a map without the network, so no slicer has any effect."
        elif step == 0 and is_taught:
            reason = (
                "SW training did not help on the validation rows, so the network keeps the weights of flow matching."
            )
        elif step == 0:
            reason = "The network did not improve on its start for the validation rows, so its training is undone."
        else:
            reason = f"The network keeps its weights of step {step}."
        return f"{reason} The map is: {', '.join(one.name for one in self.map) or 'nothing, as the sets are alike'}."

    def offer(self, step: int, score: float) -> None:
        """Take in the validation score of the present weights, which are preferred if it is near the best."""
        choices, rule = self.choices, self.method.stopping
        most = choices.best * (
            1 - rule.least_gain if choices.kept_step == 0 and rule.least_gain else 1 + rule.tolerance
        )
        is_good = step == 0 or (score <= most and math.isfinite(score))
        choices.stalled = 0 if step == 0 or score < choices.best else choices.stalled + 1
        if self.whitening is not None and step:  # the copy is needed as it is, so the choice is between two
            choices.kept_step = step if is_good else 0
        elif is_good and self.kept is not None:
            self.kept.load_state_dict(self.body.network.state_dict())
            choices.kept_step, choices.best = step, min(score, choices.best) if step else score

    def get_extra_state(self) -> Tensor:
        return packed(asdict(self.choices))

    def set_extra_state(self, state: Tensor) -> None:
        self.choices = Choices(**unpacked(state))


def _check_own_network(body: Residual, inputs: int, outputs: int, preset: str) -> None:
    like = next(body.parameters(), torch.zeros(0))
    labels = [like.new_zeros(2, dtype=torch.int64)] * body.takes_labels
    try:
        with in_eval_mode(body), torch.random.fork_rng([]):
            found = f"gives shape {tuple(body.network(like.new_zeros(2, inputs), *labels).shape)}"
    except RuntimeError as error:
        found = f"fails ({first_line(error)})"
    if found != f"gives shape {(2, outputs)}":
        raise ValueError(
            f"preset={preset!r} needs a network from shape {(2, inputs)} to {(2, outputs)}, and yours {found}; "
            "check dim=, or leave out the preset, which takes a network of any output shape"
        )


def _take_stored_parts(learner: Learner, state: dict[str, Any], prefix: str, *_: object) -> None:
    """A stored network may be of another kind or size than a new one."""
    if f"{prefix}_extra_state" not in state:
        return
    method = learner.method
    parts = [learner.body.network, *own_stages([*method.before, *method.stand_in, *method.after])]
    for name in ("map", "aside"):
        holder = learner.get_submodule(name)
        holder.own_parts = parts  # type: ignore[assignment]
        holder.load_state_dict(below(state, f"{prefix}{name}."))
    if learner.kept is not None or below(state, f"{prefix}kept."):
        learner.kept = deepcopy(learner.body.network).requires_grad_(False)
        for name, value in learner.kept.state_dict(prefix=f"{prefix}kept.").items():
            state.setdefault(name, value)
    frame = state.get(f"{prefix}whitening.frame")
    learner.whitening = None if frame is None else Whitening(*frame.shape).to(learner.map.like)

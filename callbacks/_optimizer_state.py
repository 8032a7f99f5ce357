"""What is known of one optimiser in someone else's module, and the rate that it gets."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn
from torch.optim import Optimizer

from sw_lightning._common import distributed as group
from sw_lightning._common.numerics import mean_variance, widest_float
from sw_lightning._common.paths import first_line
from sw_lightning.callbacks._terms import Operator, Term, gauss_newton, hessian, normalised_leaves
from sw_lightning.rates import (
    STABLE_FACTOR,
    WINDOW,
    CurvatureRate,
    DivergenceGuard,
    Observation,
    RateController,
    WarmUpDecay,
    innermost,
    leading_group,
    slice_curvature,
    top_eigenpair,
)

_FIRST_ITERATIONS = 4
_LATER_ITERATIONS = 1
# SGD is stable on the loss's other terms at the automatic rate, if their top eigenvalue counts this much.
_HESSIAN_SHARE = 1.5
# Weights before a batch norm answer too long a step by growing, which flattens the network (Arora et al., 2019).
# That costs them speed later, so it is allowed only where they hold nearly all curvature, and starve the other layers.
_NORMALISED_SHARE = 1 / 16


@dataclass
class Findings:
    """What the gradients of an update were made of.

    Attributes:
        kinds: The kinds of the SW terms that reach the optimiser's parameters.
        has_others: Whether anything else does, an SW term that is maximised included.
        curvature: Half the loss's top eigenvalue, for a fixed matching. None if it was not measured.
        loss: The loss's value when it was.
        degree: The power of the data's scale that the loss grows with.
        spread: The data's variance, in units of the squared distance at the time.
        weight: The loss over its first SW term.
    """

    kinds: list[str] = field(default_factory=list)
    has_others: bool = False
    curvature: float | None = None
    loss: float = 1.0
    degree: float = 2.0
    spread: float = 1.0
    problem: str | None = None
    weight: float = 1.0

    def add(self, later: "Findings") -> None:
        """Take in another backward pass of the same update."""
        self.kinds = sorted({*self.kinds, *later.kinds})
        self.has_others = self.has_others or later.has_others
        self.problem = later.problem or self.problem
        if later.curvature is not None:
            self.curvature = later.curvature + (self.curvature or 0.0)
            self.loss = later.loss
            self.degree = later.degree
            self.spread = later.spread
            self.weight = later.weight


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in getattr(optimizer, "param_groups", ()) for weight in group["params"]]


class CurvatureProbe:
    """Reads backward passes for one optimiser. All ranks reach the same findings.

    If it is ``daring``, it discounts the curvature that a batch norm makes harmless.
    """

    def __init__(self, optimizer: Optimizer, daring: bool) -> None:
        self._daring = daring
        # The optimiser inside a sharded one has only this rank's parameters.
        self._optimizer = max(innermost(optimizer), optimizer, key=lambda one: len(_parameters_of(one)))
        self.vectors: dict[str, Sequence[Tensor]] = {}

    def parameters(self) -> list[Tensor]:
        return _parameters_of(self._optimizer)

    def has_gradients(self) -> bool:
        return any(weight.grad is not None and bool(weight.grad.any()) for weight in self.parameters())

    def examine(
        self,
        loss: Tensor,
        terms: Sequence[tuple[Term, set[int]]],
        other_leaves: set[int],
        measure: Callable[[bool], bool],
    ) -> Findings:
        """``terms`` come with the parameters that they reach. ``measure`` is told whether there are other terms."""
        own = {id(weight) for weight in self.parameters()}
        reaching = [term for term, leaves in terms if own & leaves]
        found = Findings(sorted({term.kind for term in reaching}), bool(own & other_leaves))
        curvature = 0.0
        if reaching and measure(found.has_others):
            try:
                descended = -loss if leading_group(self._optimizer).get("maximize") else loss
                curvature = self._curvature(descended, reaching, found)
            except RuntimeError as error:
                found.problem = first_line(error)
                curvature = math.nan
        values = [found.has_others, curvature, loss.item(), found.spread]
        shared = torch.tensor([values], dtype=widest_float(loss.device), device=loss.device)
        others, curvatures, losses, spreads = group.gather_rows(shared, [1] * group.world_size()).T
        found.has_others = bool(others.any())
        found.loss = losses.mean().item()
        found.spread = spreads.mean().item()
        if reaching:
            term = group.mean_over_ranks(reaching[0].record.value.detach().float().mean()).item()
            found.weight = abs(found.loss / term) if term else 1.0
        found.curvature = largest if 0 < (largest := curvatures.max().item()) < math.inf else None
        return found

    def _curvature(self, loss: Tensor, terms: Sequence[Term], found: Findings) -> float:
        outputs = []
        weights = []
        for term in terms:
            record = term.record
            slope = term.slope(loss)
            found.has_others |= slope < 0
            # Two clouds that both move can close their gap twice as fast.
            sharpness = max(slope, 0) * slice_curvature(record.directions, record.slice_weights) * len(term.moving)
            outputs += term.moving
            weights += [sharpness / max(1, cloud.shape[:-1].numel()) for cloud in term.moving]
        record = terms[0].record
        found.degree = 2 if found.has_others else record.degree
        found.spread = mean_variance(record.y.flatten(0, -2)) / max(record.squared.item(), 1e-30)
        parameters = [weight for weight in self.parameters() if weight.requires_grad]
        if not max(weights, default=0) > 0:
            return 0.0
        operator = gauss_newton(outputs, weights, parameters)
        curvature = self._top("terms", operator, parameters)
        if self._daring and (normalised := normalised_leaves(outputs)):
            discounted = self._top("discounted", operator, parameters, normalised)
            curvature = discounted if discounted < 2 * _NORMALISED_SHARE * curvature else curvature
        if found.has_others:
            curvature += _HESSIAN_SHARE * self._top("loss", hessian(loss, parameters), parameters)
        return curvature

    def _top(
        self, name: str, operator: Operator, parameters: Sequence[Tensor], discounted: Collection[int] = ()
    ) -> float:
        """In units of the leading group's rate, since the other groups keep their ratio to it."""
        groups = self._optimizer.param_groups
        first = float(leading_group(self._optimizer)["lr"])
        ratios = {id(one): float(part["lr"]) / first if first else 1.0 for part in groups for one in part["params"]}
        roots = [
            (ratios[id(weight)] * (_NORMALISED_SHARE if id(weight) in discounted else 1)) ** 0.5
            for weight in parameters
        ]

        def scaled(vector: Sequence[Tensor]) -> list[Tensor]:
            return [part if root == 1 else part * root for part, root in zip(vector, roots, strict=True)]

        start = self.vectors.pop(name, None)
        if start is not None and [part.shape for part in start] != [weight.shape for weight in parameters]:
            start = None
        iterations = _FIRST_ITERATIONS if start is None else _LATER_ITERATIONS
        value, vector = top_eigenpair(lambda part: scaled(operator(scaled(part))), parameters, start, iterations)
        if 0 < value < math.inf:
            self.vectors[name] = vector
        return value


# Sorting softens the loss, so a rate may pass that edge if it decays at the end. The curvature here is never lowered.
_AUTOMATIC_FACTOR = 2.6
_WARM_UP = 30
_DECAY = 0.4
# A rate within this factor of the limit may have been tuned to the gradient's noise, so the run ends on it.
_MAYBE_TUNED = 12


def is_sgd(optimizer: Optimizer) -> bool:
    return isinstance(innermost(optimizer), torch.optim.SGD | torch.optim.ASGD)


@dataclass(frozen=True)
class Policy:
    """What the callback's arguments ask for.

    Attributes:
        automatic: Set the rate from the curvature.
        force: Scale the rate even if the loss has other terms.
        limited: Raise it no further than the curvature allows.
    """

    automatic: bool
    force: bool
    limited: bool


class OptimizerState:
    """``factor`` is called before each update, and gives ESSF's factor for the kinds of term that were found."""

    def __init__(
        self,
        optimizer: Optimizer,
        module: nn.Module,
        policy: Policy,
        factor: Callable[["OptimizerState"], float | None],
        total_steps: float,
        scheduler: object,
    ) -> None:
        self.optimizer = innermost(optimizer)
        self.is_sgd = is_sgd(optimizer)
        self.probe = CurvatureProbe(optimizer, policy.automatic)
        self._module = module
        self._policy = policy
        self._factor = factor
        self._total_steps = total_steps
        self._is_scheduled = scheduler is not None
        self._peaks = getattr(scheduler, "max_lrs", None)
        self.found = Findings()
        self.pending = Findings()
        self.updates = 0
        self.updates_at_look = 0
        self.gave_up = False
        self.loss: Tensor | None = None
        self._top_rate, self._first_curvature, self._own_rate = 0.0, 0.0, self._unit_rate()
        self._guard = DivergenceGuard()
        self._raised = False
        self.is_in_doubt = False
        self._guarded_weight = 1.0
        decays = self._is_scheduled or total_steps < math.inf
        self._rule = CurvatureRate(_AUTOMATIC_FACTOR if decays else STABLE_FACTOR, momentum=self._setting("momentum"))
        self.controller = RateController(guard=self._guard if policy.automatic else None)
        if self.is_sgd:
            self.controller.attach(optimizer, self._observe, self._own_rate)

    @property
    def applied_factor(self) -> float:
        """What the user's own rate was last multiplied by, the automatic rate's schedule aside."""
        rate = self.controller.state.effective_lr
        if self.controller.rule is None or rate is None:
            return self.controller.multiplier
        return rate / (self._own_rate or 1.0)

    def _setting(self, name: str) -> float:
        return float(leading_group(self.optimizer).get(name, 0.0))

    def _unit_rate(self) -> float | None:
        """Schedulers note the rate that they started from, or their peak."""
        if self._peaks is not None:
            return next(
                peak
                for peak, own in zip(self._peaks, self.optimizer.param_groups, strict=True)
                if own is leading_group(self.optimizer)
            )
        return self._setting("max_lr") or self._setting("initial_lr") or self._setting("lr") or None

    def needs_curvature(self, has_others: bool) -> bool:
        if not self.is_sgd or self._policy.automatic:
            return self.is_sgd
        return self._policy.limited and not (has_others or self.found.has_others or self.gave_up)

    def commit(self) -> None:
        """An update shows which of the backward passes were meant for this optimiser.

        Other terms are never forgotten.
        """
        found = self.found
        pending = self.pending
        self.pending = Findings()
        found.has_others |= pending.has_others
        found.kinds = pending.kinds or found.kinds
        found.problem = pending.problem or found.problem
        if pending.curvature is not None:
            # It is never taken as lower than at first: a high rate flattens a network, and would then rise for ever.
            to_squared = abs(pending.loss or 1.0) ** (2 / pending.degree - 1)
            self._first_curvature = self._first_curvature or pending.curvature * to_squared
            found.curvature = max(pending.curvature, self._first_curvature / to_squared)
            found.loss = pending.loss
            found.degree = pending.degree
            found.spread = pending.spread
            found.weight = pending.weight

    def _observe(self) -> Observation:
        self.commit()
        factor = self._factor(self)
        found = self.found
        self.controller.multiplier = 1.0
        if self._policy.automatic and found.curvature is not None:
            if self.controller.rule is None:
                self.controller.use(self._rule, WarmUpDecay(_WARM_UP, 0.0 if self._is_scheduled else _DECAY))
            self._rule.state.network_curvature = self._curvature_now(rising_only=False)
        elif factor is not None and not self._policy.automatic:
            self.controller.multiplier = self.allowed(factor)
        self._raised |= self._is_guarded()
        if self._is_guarded() and self.loss is not None:
            self._show_guard(self.loss)
        self.updates += 1
        return Observation(self.updates - 1, self._total_steps)

    def allowed(self, factor: float) -> float:
        found = self.found
        policy = self._policy
        if found.has_others:
            return factor if policy.force else 1.0
        if not (policy.limited and found.kinds):
            return factor
        # Against the highest rate so far, so that a scheduler's decay is not undone.
        self._top_rate = max(self._top_rate, self._setting("lr"), self._unit_rate() or 0.0)
        if self.gave_up or found.curvature is None or not self._top_rate:
            return 1.0
        curvature = self._curvature_now(rising_only=True) + self._setting("weight_decay")
        limit = STABLE_FACTOR * (1 - self._setting("momentum")) / curvature / self._top_rate
        fading = WarmUpDecay(warm_up=0).share(Observation(self.updates, self._total_steps)) ** 2
        return 1 + (min(factor, max(1.0, limit)) - 1) * (fading if limit < _MAYBE_TUNED else 1.0)

    def _curvature_now(self, rising_only: bool) -> float:
        """A loss of degree q is a multiple of ``(SW^2)^(q / 2)``, so its curvature follows its value."""
        found = self.found
        assert found.curvature is not None
        if found.degree == 2 or self.loss is None:
            return found.curvature
        ratio = abs(group.mean_over_ranks(self.loss.float()).item() / (found.loss or math.nan))
        growth = ratio ** (1 - 2 / found.degree) if 0 < ratio < math.inf else 1.0
        return found.curvature * (max(1.0, growth) if rising_only else growth)

    def _is_guarded(self) -> bool:
        if self._policy.automatic:
            return self.controller.rule is not None
        return self._policy.limited and self.found.curvature is not None and self.controller.multiplier > 1

    def _weights(self) -> dict[str, Tensor]:
        weights = {str(place): weight.detach() for place, weight in enumerate(self.probe.parameters())}
        return weights | {name: buffer for name, buffer in self._module.named_buffers() if buffer.is_floating_point()}

    def _show_guard(self, loss: Tensor) -> None:
        squared = loss.float().abs() ** (2 / self.found.degree)
        if not self._guard.started:
            if not math.isfinite(first := group.mean_over_ranks(squared).item()):
                return
            self._guard.start(first, first * self.found.spread, self._weights())
            self._guarded_weight = self.found.weight
        self._guard.record(squared, self._weights)

    def review(self, last: bool) -> None:
        """After a batch. A raised rate that diverges once is given up, so the run is then the user's own."""
        if not (
            self._raised and (last or self._guard.window_is_full or (self.loss is None and self.updates % WINDOW == 0))
        ):
            return
        # The loss also grows if its weight does, as in a warm-up. Only a watched step can tell.
        self.is_in_doubt = not (last or self.is_in_doubt) and self._guard.window_is_full and self._guard.has_grown
        if self.is_in_doubt:
            return
        if self._guard.state.limit is not None and self.found.weight > self._guarded_weight > 0:
            self._guard.state.limit *= (self.found.weight / self._guarded_weight) ** (2 / self.found.degree)
            self._guarded_weight = self.found.weight
        self._raised, weights = False, self._weights()
        if not (self._guard.check(weights, self.updates) and self._guard.mend(weights, self.updates)):
            self.optimizer.state.clear()
            self.gave_up = not self._policy.automatic
            if self.gave_up:
                rank_zero_info("ESSFCallback leaves the rate as you set it from here on.")

    def state_dict(self) -> dict[str, Any]:
        return {
            "found": asdict(self.found),
            "own": [self.updates, self.gave_up, self._top_rate, self._first_curvature],
            "eigenvectors": {name: list(vector) for name, vector in self.probe.vectors.items()},
            "own_rate": self._own_rate,
            "guarded_weight": self._guarded_weight,
            "guard": vars(self._guard.state) | {"window": list(self._guard.state.window)},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.found = Findings(**state["found"])
        self.updates, self.gave_up, self._top_rate, self._first_curvature = state["own"]
        device = self.probe.parameters()[0].device
        self.probe.vectors = {
            name: [part.to(device) for part in own] for name, own in state.get("eigenvectors", {}).items()
        }
        # A plateau's scheduler lowers the optimiser's rate, and leaves no note of what it was.
        self._own_rate = state.get("own_rate", self._own_rate)
        self._guarded_weight = state.get("guarded_weight", math.inf)
        if self.is_sgd:
            self.controller.attach(self.optimizer, self._observe, self._own_rate)
        vars(self._guard.state).update(state["guard"])

"""What drives one optimiser in someone else's module: which terms, and how sharply."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.optim import Optimizer

from sw_lightning._common import distributed as group
from sw_lightning._common.numerics import mean_variance, widest_float
from sw_lightning._common.paths import first_line
from sw_lightning.rates import innermost, leading_group, slice_curvature, top_eigenpair
from sw_lightning.tracing import Operator, Term, gauss_newton, hessian, normalised_leaves

_FIRST_ITERATIONS, _LATER_ITERATIONS = 4, 1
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
    """

    kinds: list[str] = field(default_factory=list)
    has_others: bool = False
    curvature: float | None = None
    loss: float = 1.0
    degree: float = 2.0
    spread: float = 1.0
    problem: str | None = None

    def add(self, later: "Findings") -> None:
        """Take in another backward pass of the same update."""
        self.kinds, self.has_others = sorted({*self.kinds, *later.kinds}), self.has_others or later.has_others
        self.problem = later.problem or self.problem
        if later.curvature is not None:
            self.curvature = later.curvature + (self.curvature or 0.0)
            self.loss, self.degree, self.spread = later.loss, later.degree, later.spread


class Examiner:
    """Reads backward passes for one optimiser. All ranks reach the same findings.

    If it is ``daring``, it discounts the curvature that a batch norm makes harmless.
    """

    def __init__(self, optimizer: Optimizer, daring: bool) -> None:
        self._daring = daring
        self._optimizer = innermost(optimizer)
        self.vectors: dict[str, Sequence[Tensor]] = {}

    def parameters(self) -> list[Tensor]:
        return [weight for group in self._optimizer.param_groups for weight in group["params"]]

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
                found.problem, curvature = first_line(error), math.nan
        values = [found.has_others, curvature, loss.item(), found.spread]
        shared = torch.tensor([values], dtype=widest_float(loss.device), device=loss.device)
        others, curvatures, losses, spreads = group.gather_rows(shared, [1] * group.world_size()).T
        found.has_others, found.loss, found.spread = bool(others.any()), losses.mean().item(), spreads.mean().item()
        found.curvature = largest if 0 < (largest := curvatures.max().item()) < math.inf else None
        return found

    def _curvature(self, loss: Tensor, terms: Sequence[Term], found: Findings) -> float:
        outputs, weights = [], []
        for term in terms:
            record, slope = term.record, term.slope(loss)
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

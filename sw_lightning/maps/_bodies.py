"""The two operations that hold a network. Rows become *standard*, the network moves those, and the loss sees them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sw_lightning._common.gaussians import Matrix
from sw_lightning.maps._conditions import Conditions
from sw_lightning.maps._networks import FlowNetwork
from sw_lightning.maps._operation import Operation


class Body(Operation):
    """An operation with a network.

    Args:
        network: From standard rows, followed by their ``Conditions``, to their change.
        levels: Of the context that the network takes.
    """

    name = "network"

    def __init__(self, network: nn.Module, levels: Sequence[int] = (), **tensors: Tensor) -> None:
        super().__init__(**tensors)
        self.network = network
        self.conditions = Conditions(levels)

    def arguments(self) -> dict[str, Any]:
        return {"levels": self.conditions.levels}

    def standard(self, rows: Tensor, side: int) -> Tensor:
        """Of the source, which is side 0, or of the target."""
        raise NotImplementedError

    def unmoved(self, standard: Tensor) -> Tensor:
        """What ``moved`` gives for a network of zeros."""
        return standard

    def moved(self, standard: Tensor, context: Tensor | None = None) -> Tensor:
        raise NotImplementedError

    def seen(self, standard: Tensor) -> Tensor:
        return standard

    def given(self, rows: Tensor, context: Tensor | None) -> tuple[Tensor, Tensor | None]:
        return self(rows, context), context


class Residual(Body):
    """``z = (x - centres[0]) / units[0]`` is moved to ``start(z) + lift(network(project(z)))``, and scaled back.

    That gives ``centres[1] + moved * units[1] * varies``. The projection is held within ``bounds``, if there are any.
    The loss sees ``view(moved)``. ``back`` is the inverse of ``start``, where training needs it.

    Args:
        of_noise: The inputs are noise, which is taken as it is. There is then no start, unless that is a matrix.
        takes_labels: Call the network as ``network(rows, labels)``.
    """

    holds = "centres units varies bounds"

    def __init__(
        self, network: nn.Module, levels: Sequence[int] = (), of_noise: bool = False, takes_labels: bool = False
    ) -> None:
        super().__init__(network, levels, centres=torch.zeros(2), units=torch.ones(2), varies=torch.ones(()))
        self.of_noise = of_noise
        self.takes_labels = takes_labels
        self.start, self.project, self.lift, self.view, self.back = (Matrix() for _ in range(5))

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | {"of_noise": self.of_noise, "takes_labels": self.takes_labels}

    def standard(self, rows: Tensor, side: int) -> Tensor:
        if side == 0 and self.of_noise:
            return rows
        return (rows - self.centres[side]) / self.units[side]

    def unmoved(self, standard: Tensor) -> Tensor:
        return self.start(standard)

    def moved(self, standard: Tensor, context: Tensor | None = None) -> Tensor:
        inputs = self.project(standard)
        inputs = inputs.clamp(self.bounds[0], self.bounds[1]) if self.bounds.ndim > 1 else inputs
        if self.takes_labels:
            change = self.lift(self.network(inputs, self.conditions.labels(context)))
        else:
            change = self.lift(self.network(self.conditions(inputs, context)))
        return change if self.of_noise and self.start.core is None else self.start(standard) + change

    def seen(self, standard: Tensor) -> Tensor:
        return self.view(standard.flatten(1))

    def forward(self, rows: Tensor, context: Tensor | None = None) -> Tensor:
        return torch.addcmul(self.centres[1], self.moved(self.standard(rows, 0), context), self.units[1] * self.varies)


class Flow(Body):
    """Follows a velocity field in some leading components, and in the log length of the *remainder* that they leave.

    The remainder's direction passes through. The network is built before the number of components is known, so those
    that are not needed stay 0. All are bounded, so that a far row is moved as it would be at the range's edge.

    Args:
        passes: Through the network, for each row.
        order: The solver's. See ``FlowNetwork.forward``.
    """

    holds = "centre project lift bounds costs units length"
    network: FlowNetwork
    _MOST_LOG_STRETCH = 1.5

    def __init__(self, network: FlowNetwork, levels: Sequence[int] = (), passes: int = 8, order: int = 2) -> None:
        super().__init__(network, levels)
        self.passes = passes
        self.order = order

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | {"passes": self.passes, "order": self.order}

    def parts(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The coordinates before their bounds, and the remainder."""
        scores = (centred := rows - self.centre) @ self.project
        remainder = centred - scores @ self.lift
        squares = (remainder / self.units).float().square().sum(1, keepdim=True)
        lengths = (squares.clamp_min(1e-30).log() / 2 - self.length[0]) / self.length[1]
        return torch.cat([scores, lengths.to(scores.dtype)], dim=1), remainder

    def standard(self, rows: Tensor, side: int = 0) -> Tensor:
        return self.parts(rows)[0].clamp(self.bounds[0], self.bounds[1])

    def moved(self, standard: Tensor, context: Tensor | None = None) -> Tensor:
        change = self.network(self.conditions(standard, context), self.passes, self.order)
        return torch.addcmul(standard, change, self.costs.sign())

    def forward(self, rows: Tensor, context: Tensor | None = None) -> Tensor:
        coordinates, remainder = self.parts(rows)
        inputs = self.conditions(coordinates.clamp(self.bounds[0], self.bounds[1]), context)
        change = self.network(inputs, self.passes, self.order)
        stretch = (change[:, -1:] * self.length[1]).clamp(-self._MOST_LOG_STRETCH, self._MOST_LOG_STRETCH).exp() - 1
        return rows + change[:, :-1] @ self.lift + stretch * remainder

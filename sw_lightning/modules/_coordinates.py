"""A network's closed-form start, and the coordinates that it and the loss work in."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from sw_lightning._common.gaussians import Moments, SymmetricMap, fit_moments, whitening_power
from sw_lightning.stages import Batch, Stage

FLOW_MATCHING = "flow matching"
Network = Callable[[Tensor], Tensor]


class Coordinates(nn.Module):
    """Places a network in a map. Rows become *standard*, the network moves those, and the loss has a view of them.

    Attributes:
        widths: Those of the network's inputs and outputs.
        unit: What the loss is divided by, so that a rate means the same at any scale.
        start_name: What the report calls the map that a network of zeros gives. None if that is no stage of its own.
        checks_width: Whether rows are flattened, and must have the module's dimension.
        needs_all_rows: Whether ``fit`` wants more than the first batch.
        has_unit: Whether ``unit`` may differ from 1.
        sharpens: Whether the network's curvature grows as it learns, and must be measured again.
    """

    fitted: Tensor
    unit: Tensor
    start_name: str | None = None
    checks_width = needs_all_rows = sharpens = has_unit = True

    def __init__(self, input_dim: int, dim: int) -> None:
        super().__init__()
        self.widths = input_dim, dim
        self.register_buffer("fitted", torch.zeros(()))
        self.register_buffer("unit", torch.ones(()))

    def fit(self, rows: Batch) -> None:
        raise NotImplementedError

    def read_buffers(self) -> None:
        """Before training, read from the buffers whatever a step would otherwise have to ask the device."""

    def standard_inputs(self, inputs: Tensor) -> Tensor:
        return inputs

    def standard_target(self, target: Tensor) -> Tensor:
        return target

    def standard(self, rows: Batch) -> Batch:
        return rows._replace(source=self.standard_inputs(rows.source), target=self.standard_target(rows.target))

    def moved(self, standard: Tensor, network: Network) -> Tensor:
        raise NotImplementedError

    def seen(self, standard: Tensor) -> Tensor:
        return standard.flatten(1)

    def no_change(self, inputs: Tensor) -> Tensor:
        """What an untrained network gives."""
        return inputs.new_zeros(len(inputs), self.widths[1])

    def move_costs(self) -> Tensor:
        """What the square of a change in each coordinate of standard rows adds to their displacement."""
        return torch.ones_like(self.unit)

    def trained_rows(self, standard: Tensor, network: Network) -> Tensor:
        """The rows whose curvature sets the rate."""
        return self.seen(self.moved(standard, network))

    def forward(self, inputs: Tensor, network: Network) -> Tensor:
        return self.moved(inputs, network)


class NetworkStage(Stage):
    """``taught`` is the network as flow matching left it, before SW training."""

    name = "network"

    def __init__(self, coordinates: Coordinates, network: nn.Module, taught: nn.Module | None = None) -> None:
        super().__init__()
        self.coordinates = coordinates
        self.network = network
        self._taught = [taught] if taught else []  # in a list, so that an export does not hold it

    def forward(self, rows: Tensor) -> Tensor:
        return self.coordinates(rows, self.network)

    def trace(self, rows: Tensor, context: Tensor | None = None) -> dict[str, Tensor]:
        traced = {}
        if self.coordinates.start_name is not None:
            traced[self.coordinates.start_name] = self.coordinates(rows, self.coordinates.no_change)
        for taught in self._taught:
            traced[FLOW_MATCHING] = self.coordinates(rows, taught)
        return traced | super().trace(rows)


class GaussianCoordinates(Coordinates):
    """Standard rows are centred, in column units, and scaled so that the target's mean variance is 1.

    The loss sees them whitened, since uniform slices hardly notice narrow directions.
    """

    start_name = "Gaussian map"
    units: Tensor
    varies: Tensor
    target_centre: Tensor

    def __init__(self, input_dim: int, dim: int) -> None:
        super().__init__(input_dim, dim)
        self.register_buffer("units", torch.ones(dim))
        self.register_buffer("varies", torch.ones(dim))
        self.register_buffer("target_centre", torch.zeros(dim))
        self.view = SymmetricMap(dim)
        self.lift = SymmetricMap(dim)

    def fit(self, rows: Batch) -> None:
        self._take(fit_moments(rows.source, rows.target, weights=(rows.source_weights, rows.target_weights)))

    def _take(self, moments: Moments) -> None:
        self.fitted.fill_(1)
        _assign(self.units, moments.units)
        _assign(self.varies, moments.varies)
        _assign(self.target_centre, moments.means[-1])
        view = moments.covariances[-1].whitening(whitening_power(len(self.units)))
        self.view.assign(view)
        self.lift.assign(view.power(-1))

    def standard_target(self, target: Tensor) -> Tensor:
        return (target - self.target_centre) / self.units

    def seen(self, standard: Tensor) -> Tensor:
        return self.view(standard)

    def forward(self, inputs: Tensor, network: Network) -> Tensor:
        moved = self.moved(self.standard_inputs(inputs), network)
        return torch.addcmul(self.target_centre, moved, self.units * self.varies)


class TranslatorCoordinates(GaussianCoordinates):
    """Starts at the Gaussian map."""

    source_centre: Tensor

    def __init__(self, input_dim: int, dim: int) -> None:
        super().__init__(input_dim, dim)
        self.register_buffer("source_centre", torch.zeros(dim))
        self.start = SymmetricMap(dim)
        self.project = SymmetricMap(dim)

    def _take(self, moments: Moments) -> None:
        super()._take(moments)
        _assign(self.source_centre, moments.means[0])
        self.start.assign(moments.transport)
        self.project.assign(moments.covariances[0].whitening(whitening_power(len(self.units))))

    def standard_inputs(self, inputs: Tensor) -> Tensor:
        return (inputs - self.source_centre) / self.units

    def moved(self, standard: Tensor, network: Network) -> Tensor:
        return self.start(standard) + self.lift(network(self.project(standard)))


class PotentialCoordinates(TranslatorCoordinates):
    """A gradient stays one only if its lift is its project's transpose."""

    def __init__(self, input_dim: int, dim: int) -> None:
        super().__init__(input_dim, dim)
        self.inverse = SymmetricMap(dim)

    def _take(self, moments: Moments) -> None:
        super()._take(moments)
        source = moments.covariances[0]
        self.project.assign(source.whitening(0))
        self.lift.assign(source.whitening(0))
        self.inverse.assign(moments.transport.power(-1))


class GeneratorCoordinates(GaussianCoordinates):
    """Starts as the target's Gaussian, along as many principal axes as the noise has dimensions."""

    start: Tensor

    def __init__(self, noise_dim: int, dim: int) -> None:
        super().__init__(noise_dim, dim)
        self.register_buffer("start", torch.eye(noise_dim, dim))

    def fit(self, rows: Batch) -> None:
        self._take(fit_moments(rows.target, weights=[rows.target_weights]))

    def _take(self, moments: Moments) -> None:
        super()._take(moments)
        core, _, axes = moments.covariances[0]
        variances, vectors = torch.linalg.eigh(core)
        factor = (vectors * variances.clamp_min(0).sqrt()).T.flip(0)[: len(self.start)]
        _assign(self.start.zero_()[: len(factor)], factor if axes is None else factor @ axes.T)

    def moved(self, standard: Tensor, network: Network) -> Tensor:
        return standard @ self.start + self.lift(network(standard))


def _assign(buffer: Tensor, value: Tensor) -> None:
    buffer.copy_(value.to(buffer.dtype))
    if not buffer.isfinite().all():
        raise ValueError(f"the data's range does not fit in {buffer.dtype}; train in 32-bit or mixed precision")

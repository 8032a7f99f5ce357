"""The interface that every slicer implements."""

from torch import Tensor, nn

from sw_lightning.slicers._clouds import Clouds


class Slicer(nn.Module):
    """Chooses directions theta_l and weights r_l for the loss ``sum_l r_l W_p^p(theta_l)``.

    Override any of the methods. Left alone, they give uniform directions with equal weights, and no features. A slicer
    sees the global batch on every rank, so it needs no code for several devices. State that must reach checkpoints
    goes in buffers or in ``get_extra_state``.
    """

    @property
    def has_features(self) -> bool:
        """Whether this slicer's class overrides ``features``."""
        return type(self).features is not Slicer.features

    def prepare(self, dim: int) -> None:
        """Build any state whose shape depends on d. A module that knows d calls this once, before any clouds."""

    def directions(self, clouds: Clouds, num_slices: int) -> Tensor:
        """Return unit vectors of shape (L, d). L need not be ``num_slices``.

        Runs under ``no_grad``: the loss treats the result as constant.
        """
        return clouds.uniform_directions(num_slices)

    def slice_weights(self, costs: Tensor, directions: Tensor, clouds: Clouds) -> Tensor | None:
        """Return the weights r of shape (L,), or None for 1 / L each. Gradients flow through them.

        Args:
            costs: Each slice's W_p^p, shape (L,).
            directions: Shape (L, d).
            clouds: The clouds being compared.
        """
        return None

    def features(self, points: Tensor, clouds: Clouds) -> Tensor | None:
        """Return further, nonlinear slices of shape (n + m, F), or None. The mean of their W_p^p is added to the loss.

        Scale the features to set their weight. Gradients flow through them to the points.

        Args:
            points: The first cloud's rows and then the second's, shape (n + m, d), gathered from all ranks.
            clouds: The clouds being compared.
        """
        return None

    def scaling(self, ambient_dim: int, effective_dim: float, p: float) -> float | None:
        """Return the factor by which this slicer shrinks SW_p^p (no root) on data of the given dimensions.

        ``ESSFCallback`` divides the rate by it. It is ``essf(d, k, p)`` for uniform directions, and 1 for directions
        inside the data's subspace. With None, the callback measures it from the directions and weights in use.
        """
        return None

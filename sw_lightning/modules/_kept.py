"""The weights that validation chose."""

import math
from copy import deepcopy

import torch
from torch import Tensor, nn


class KeptWeights(nn.Module):
    """A second copy of the network, so that one checkpoint both predicts with the best weights and resumes exactly."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = deepcopy(network).requires_grad_(False)
        self.forget()

    def forget(self) -> None:
        self.step: int | None = None
        self.best, self.stalled = math.inf, 0

    def offer(self, network: nn.Module, step: int, score: float, tolerance: float, least_gain: float) -> None:
        """Later weights win a near tie, since they have learned things that the score cannot see.

        The start is left only for a gain of ``least_gain``, as the best of many noisy scores would beat it by chance.
        """
        most = self.best * (1 - least_gain if self.step == 0 and least_gain else 1 + tolerance)
        self.stalled = 0 if score < self.best else self.stalled + 1
        if score <= most and math.isfinite(score):
            self.network.load_state_dict(network.state_dict())
            self.step, self.best = step, min(score, self.best)

    def get_extra_state(self) -> Tensor:
        """Whole numbers, which an average of ``state_dict``s leaves alone. The score is stored as its bits."""
        bits = torch.tensor(self.best, dtype=torch.float64).view(torch.int64).item()
        return torch.tensor([-1 if self.step is None else self.step, self.stalled, bits])

    def set_extra_state(self, state: Tensor) -> None:
        step, self.stalled, bits = state.long().tolist()
        self.step, self.best = None if step < 0 else step, torch.tensor(bits).view(torch.float64).item()

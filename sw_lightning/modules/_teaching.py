"""Teaching a network its first map by flow matching on minibatch transport plans (Tong et al., 2024)."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from sw_lightning._common import distributed as group
from sw_lightning._common.progress import tracked
from sw_lightning._common.random import Draws, derived_generator, derived_seed, in_random_order
from sw_lightning.modules._coordinates import FLOW_MATCHING, Coordinates
from sw_lightning.modules._networks import FlowNetwork
from sw_lightning.modules._pairing import partners
from sw_lightning.stages import Batch, refreshed

_BATCH = 512
_PAIRS_PER_STEP = 24
_PAIRS_PER_ROW = 12
_MOST_PAIRS = 60_000
_LEAST_STEPS = 300
_RATE = 6e-3
_WARM_UP = 30
_DECAY = 0.7
_TEACHER_WIDTHS = (192, 192, 192)
_ROWS_AT_ONCE = 8192


@dataclass(frozen=True)
class Teaching:
    """How a network is taught before SW trains it. It learns the velocity of straight paths between paired rows.

    A network that is no velocity field learns to imitate one that was taught so.

    Attributes:
        steps: The most updates. There are at most three for each of the run's own.
        steps_per_row: The most updates for each training row, past the first 300.
        block: The number of rows that each exact plan pairs.
        rounds: How often rows are paired. Later rounds bring the pairs nearer to the optimal map's.
        keep: The fraction of a source row that is kept when it is drawn. The rest is noise like its neighbours', so
            that the network cannot learn the rows by heart.
        blur: The deviation of the noise at the middle of a path, where the rows' own is 1.
    """

    steps: int = 2400
    steps_per_row: float = 1.0
    block: int = 512
    rounds: int = 1
    keep: float = 0.75
    blur: float = 0.3


class Teacher(nn.Module):
    """The network as teaching left it, and what became of it."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = deepcopy(network).requires_grad_(False)
        self.has_taught = self.is_left_out = False

    def get_extra_state(self) -> Tensor:
        return torch.tensor([self.has_taught, self.is_left_out]).long()

    def set_extra_state(self, state: Tensor) -> None:
        self.has_taught, self.is_left_out = state.bool().tolist()


def drawn_rows(rows: Batch, count: int, keep: float, device: torch.device) -> Batch:
    """``count`` rows of each cloud, of equal weights and in random order. Every rank gets the first rank's."""
    source, target = rows.unweighted()[:2]
    source = refreshed(source, count, keep) if keep < 1 else source[in_random_order(len(source), count)]
    drawn = Batch(source, target[in_random_order(len(target), count)]).each(lambda cloud: cloud.to(device))
    for cloud in drawn[:2] if group.world_size() > 1 else ():
        torch.distributed.broadcast(cloud, 0)
    return drawn


class Pool(NamedTuple):
    """Standard rows that stay on the device, from which a taught network's SW steps take their batches.

    A batch is a run of rows, which costs no copy. Its place depends on its number alone, so a run resumes exactly.
    """

    rows: Batch
    sizes: tuple[int, int]
    seed: int

    def batch(self, number: int) -> Batch:
        """This rank's share."""
        return Batch(self._run(number, 0), self._run(number, 1))

    def _run(self, number: int, side: int) -> Tensor:
        cloud = self.rows[:2][side]
        size = self.sizes[side]
        start = derived_seed(self.seed, number, side) % (len(cloud) - size)
        return cloud[start : start + size][group.own_share(size)]


def teach(network: nn.Module, coordinates: Coordinates, rows: Batch, teaching: Teaching, run_steps: float) -> None:
    """Train the float32 ``network`` on standard ``rows``, with all ranks together. It follows torch's global seed."""
    steps = int(min(teaching.steps, 3 * run_steps, max(_LEAST_STEPS, teaching.steps_per_row * rows.effective_rows())))
    device = coordinates.unit.device
    count = int(min(_PAIRS_PER_STEP * steps, _MOST_PAIRS, _PAIRS_PER_ROW * rows.effective_rows() / teaching.rounds)) + 1
    source, target = drawn_rows(rows, count, teaching.keep, device)[:2]
    costed = (source * coordinates.move_costs()).cpu()
    target = target[partners(costed, target.cpu(), teaching.block, teaching.rounds, device).to(device)]
    start = coordinates.moved(source, coordinates.no_change)
    blur = teaching.blur * (target != target[0]).any(0)
    draws = Draws(None, torch.float32, device, derived_generator(int(torch.randint(2**62, ())), device=device))
    own = group.own_share(_BATCH)
    width = start.shape[1]
    flow = network if isinstance(network, FlowNetwork) else FlowNetwork([width, *_TEACHER_WIDTHS, width]).to(device)

    def some(*clouds: Tensor) -> list[Tensor]:
        index = torch.randint(count, (_BATCH,), generator=draws.on_device, device=device)[own]
        return [cloud.index_select(0, index) for cloud in clouds]

    def path_loss() -> Tensor:
        begin, end = some(start, target)
        times = draws.uniform(_BATCH, 1)[own]
        noise = blur * draws.normal(_BATCH, width)[own]
        place = begin.lerp(end, times).addcmul(torch.sin(torch.pi * times), noise)
        velocity = (end - begin).addcmul(torch.cos(torch.pi * times), noise, value=torch.pi)
        return mse_loss(flow.velocity(place, times), velocity)

    def imitation_loss() -> Tensor:
        inputs, wanted = some(source, target)
        return mse_loss(coordinates.moved(inputs, network), wanted)

    _descend(FLOW_MATCHING, flow, path_loss, steps)
    if flow is not network:
        with torch.no_grad():
            target = torch.cat([flow.followed(part) for part in start.split(_ROWS_AT_ONCE)])
        _descend("imitating the flow", network, imitation_loss, steps)


def _descend(name: str, network: nn.Module, loss: Callable[[], Tensor], steps: int) -> None:
    weights = list(network.parameters())
    for weight in weights if group.world_size() > 1 else ():
        torch.distributed.broadcast(weight.detach(), 0)
    optimizer = torch.optim.Adam(weights, _RATE, (0.9, 0.99), fused=weights[0].device.type in ("cpu", "cuda"))
    for step in tracked(name, range(steps)):
        optimizer.param_groups[0]["lr"] = _RATE * min((step + 1) / _WARM_UP, 1, (1 - step / steps) / _DECAY)
        # DDP's hooks are on these weights, and only backward() would set them off.
        slopes = torch.autograd.grad(loss(), weights)
        if group.world_size() > 1:
            mean = group.mean_over_ranks(torch.cat([slope.flatten() for slope in slopes]))
            slopes = mean.split([weight.numel() for weight in weights])
        for weight, slope in zip(weights, slopes, strict=True):
            weight.grad = slope.reshape_as(weight).contiguous()
        optimizer.step()
    optimizer.zero_grad()

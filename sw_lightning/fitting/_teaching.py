"""Teaching a network its first map by flow matching on transport plans (Tong et al., 2024)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from sw_lightning._common import distributed as group
from sw_lightning._common.batch import Batch
from sw_lightning._common.modes import in_fast_precision
from sw_lightning._common.progress import tracked
from sw_lightning._common.random import Draws, in_random_order
from sw_lightning.maps import Body, Flow, FlowNetwork
from sw_lightning.transport import pair

FLOW_MATCHING = "flow matching"


@dataclass(frozen=True)
class Teaching:
    """How a network is taught before SW trains it. It learns the velocity of straight paths between paired rows.

    A network that is no velocity field learns to imitate one that was taught so.

    Attributes:
        steps: The most updates. There are at most ``steps_per_update`` for each update of the run itself.
        steps_per_update: That number.
        steps_per_row: The most updates for each training row, past the first 300.
        batch_size: Over all devices.
        rate: AdamW's, for a width of 256. A wider network gets less.
        pairs: The most source rows that are paired, if the data has fewer.
        pairs_per_row: The most blocks that a row is paired in.
        block: The number of rows that each transport plan pairs.
        smoothings: The amounts of ``Smoothing`` to try, in order, for as long as validation rows gain by it.
            The first only keeps flow matching from learning the rows by heart. SW steps get what is added to it.
        ample_rows: The fewer rows there are below this, the more of the first amounts are skipped.
        blur: The deviation of the noise at the middle of a path, over that of the paths' lengths in each coordinate.
            Near 0.5, rows are as spread out there as at both ends, so the solver has least to follow.
    """

    steps: int = 4000
    steps_per_update: float = 20
    steps_per_row: float = 0.6
    batch_size: int = 512
    rate: float = 5e-3
    pairs: int = 24_000
    pairs_per_row: int = 4
    block: int = 4096
    smoothings: Sequence[float] = (0.06, 0.15, 0.5)
    ample_rows: int = 16_000
    blur: float = 0.6

    def steps_for(self, rows: float, updates: float) -> int:
        return int(min(self.steps, self.steps_per_update * updates, max(300, self.steps_per_row * rows)))

    def smoothings_for(self, rows: float) -> list[float]:
        return [amount for amount in self.smoothings if amount >= max(self.smoothings) * (1 - rows / self.ample_rows)]


class Pairs(NamedTuple):
    """Standard source rows (n, k) with their context, standard target rows, and some partners (n, draws) for each."""

    source: Tensor
    context: Tensor | None
    target: Tensor
    partners: Tensor


def paired(rows: Batch, body: Body, teaching: Teaching, steps: int) -> Pairs:
    """This rank's own share of the pairs, from standard ``rows``. A class that the target lacks has none."""
    wanted = min(
        max(teaching.pairs, *map(len, rows[:2])),
        teaching.pairs_per_row * rows.effective_rows(),
        steps * teaching.batch_size / 4,
    )
    count = max(1, int(wanted / group.world_size()))
    rows = rows.unweighted()
    ours, theirs = (in_random_order(len(cloud), count).to(cloud.device) for cloud in rows[:2])
    rows = rows.each(lambda part: part[ours], lambda part: part[theirs])
    x_labels, y_labels = map(body.conditions.labels, rows[4:])
    if x_labels is not None and y_labels is not None:
        has_partners = torch.isin(x_labels, y_labels)
        rows, x_labels = rows.each(lambda part: part[has_partners], lambda part: part), x_labels[has_partners]
    source = rows.source
    scales = body.costs.sqrt() if isinstance(body, Flow) else 1.0
    # A kept number outweighs all the columns together, so that partners are alike in it first of all.
    weight = 3 * source.shape[1] ** 0.5
    x = body.conditions.beside(source * scales, rows.source_context, weight)
    y = body.conditions.beside(rows.target * scales, rows.target_context, weight)
    blur = 0.02 / (1 + 9 * source.shape[1] ** 0.5 * bool(body.conditions.numbers))
    partners = pair(x, y, x_labels=x_labels, y_labels=y_labels, blur=blur, block=teaching.block, draws=8)
    return Pairs(source, rows.source_context, rows.target, partners)


def path(begin: Tensor, end: Tensor, noise: Tensor, times: Tensor) -> tuple[Tensor, Tensor]:
    """The place ``(1 - t) begin + t end + sin(pi t) noise`` at times (n, 1), and its derivative in t."""
    angles = torch.pi * times
    return begin.lerp(end, times).addcmul(angles.sin(), noise), (end - begin).addcmul(
        angles.cos(), noise, value=torch.pi
    )


def teach(
    body: Body, pairs: Pairs, smoothed: Callable[[Tensor], Tensor], teaching: Teaching, steps: int, draws: Draws
) -> None:
    """Train the float32 ``body``'s network, with all ranks together."""
    source, context, target, partners = pairs
    size = max(1, teaching.batch_size // group.world_size())
    dim = target.shape[1]
    starts = body.conditions(body.unmoved(source), context)
    blur = teaching.blur * (target[partners[:, 0]] - starts[:, :dim]).square().mean(0).sqrt()
    flow = body.network if isinstance(body, Flow) else FlowNetwork([starts.shape[1], 192, 192, 192, dim]).to(target)

    def some(count: int) -> Tensor:
        return torch.randint(count, (size,), generator=draws.on_device, device=draws.device)

    def path_loss() -> Tensor:
        index, times = some(partners.numel()), draws.uniform(size, 1)
        inputs = starts.index_select(0, index // partners.shape[1])
        ends = target.index_select(0, partners.flatten()[index])
        inputs[:, :dim], velocity = path(smoothed(inputs[:, :dim]), ends, blur * draws.normal(size, dim), times)
        with in_fast_precision(draws.device, flow.first.out_features):
            return mse_loss(flow.velocity(inputs, flow.clocks(times)), velocity)

    _descend(FLOW_MATCHING, flow, path_loss, steps, teaching.rate * min(1.2, (256 / flow.first.out_features) ** 0.6))
    if flow is body.network:
        return
    with torch.no_grad():
        wanted = torch.cat([part[:, :dim] + flow(part, passes=16) for part in starts.split(8192)])

    def imitation_loss() -> Tensor:
        index = some(len(source))
        return mse_loss(body.moved(source[index], None if context is None else context[index]), wanted[index])

    _descend("imitating the flow", body.network, imitation_loss, steps, 1.2 * teaching.rate)


def _descend(name: str, network: nn.Module, loss: Callable[[], Tensor], steps: int, rate: float) -> None:
    weights = list(network.parameters())
    for weight in weights if group.world_size() > 1 else ():
        torch.distributed.broadcast(weight.detach(), 0)
    is_fused = weights[0].device.type in ("cpu", "cuda")
    optimizer = torch.optim.AdamW(weights, rate, (0.9, 0.99), weight_decay=0.02, fused=is_fused)
    for step in tracked(name, range(steps)):
        optimizer.param_groups[0]["lr"] = rate * min((step + 1) / min(50, steps / 8), 1, (1 - step / steps) / 0.7)
        slopes = torch.autograd.grad(loss(), weights)
        if group.world_size() > 1:
            mean = group.mean_over_ranks(torch.cat([slope.flatten() for slope in slopes]))
            slopes = mean.split([weight.numel() for weight in weights])
        for weight, slope in zip(weights, slopes, strict=True):
            weight.grad = slope.reshape_as(weight).contiguous()
        optimizer.step()
    optimizer.zero_grad()
